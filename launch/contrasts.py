"""The comparisons that a study asks for: which are primary, and how the two arms' data differ."""

from typing import Any

from ..data_mix.arms import arm_weights
from ..data_mix.ledger import original_name
from ..eval.results import Contrast
from .study import Study, StudyArm

REPETITION = 1.05  # a ratio of epochs that counts as unequal, where data read at most once counts as 1

UNREAD = {"tokens": 0, "epochs": 0.0}

Account = dict[str, Any]  # one arm of the plan


def study_contrasts(study: Study, accounts: dict[str, Account]) -> list[Contrast]:
    """Each arm against the first, and then each `[arm, baseline]` under `compare`."""
    first, *others = study.arms
    contrasts = []
    for name, baseline in dict.fromkeys([*((name, first) for name in others), *study.compare]):
        arm, other = study.arms[name], study.arms[baseline]
        null = arm.reshuffle != other.reshuffle and accounts[name] == accounts[baseline]
        changed = [f"bpb/{domain}" for domain in _changed_domains(study, arm, other)]
        primary = () if null else (*changed, *study.primary)
        contrasts.append(
            Contrast(name, baseline, primary, null, _data_change(accounts[name], accounts[baseline]))
        )
    return contrasts


def _changed_domains(study: Study, arm: StudyArm, other: StudyArm) -> list[str]:
    """Those that either arm names and that differ between the two, not those that take up the slack."""
    reference = {name: domain.weight for name, domain in study.domains.items()}
    own, others = arm_weights(reference, arm), arm_weights(reference, other)
    named = {name for one in (arm, other) for name in (*one.drop, *one.hold, *one.weights, *one.fill)}
    changed = {name for name in named if own[name] != others[name]}
    changed |= {name for name, _ in arm.perturb.items() ^ other.perturb.items()}
    scaffolds = {(one.scaffold_share, one.scaffold_control) for one in (arm, other)}
    if study.scaffolds and len(scaffolds) > 1:
        changed.add(study.scaffolds.domain)
    return sorted(changed)


def _unequal(*epochs: float) -> bool:
    return max(epochs) > REPETITION * max(min(epochs), 1)


def _data_change(arm: Account, baseline: Account) -> dict[str, Any]:
    moved: dict[str, int] = {}
    repeated: dict[str, list[float]] = {}
    for domain, own in arm["domains"].items():
        other = baseline["domains"][domain]
        # Only a perturbed arm has its perturbed pools.
        pools = {
            name: (own["pools"].get(name, UNREAD), other["pools"].get(name, UNREAD))
            for name in own["pools"] | other["pools"]
        }
        changes = {name: mine["tokens"] - theirs["tokens"] for name, (mine, theirs) in pools.items()}
        swapped = min(changes.values()) < 0 < max(changes.values())  # as scaffolds replace other maths
        moved |= changes if swapped else {domain: sum(changes.values())}
        epochs = {}
        for name in dict.fromkeys(original_name(name, pools) for name in pools):
            versions = [lines for pool, lines in pools.items() if original_name(pool, pools) == name]
            epochs[name] = [sum(line["epochs"] for line in side) for side in zip(*versions, strict=True)]
        # Scaffolds and their control trade places, so only a difference that sorting leaves counts.
        if any(map(_unequal, *map(sorted, zip(*epochs.values(), strict=True)))):
            repeated |= {name: pair for name, pair in epochs.items() if _unequal(*pair)}
    largest_first = sorted(moved.items(), key=lambda item: -abs(item[1]))
    return {
        "shrank": {name: -tokens for name, tokens in largest_first if tokens < 0},
        "grew": {name: tokens for name, tokens in largest_first if tokens > 0},
        "unequal_repetition": repeated,
    }
