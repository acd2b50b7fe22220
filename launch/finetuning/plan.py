"""Each run as a chain of stages. A stage lies under the name of all that decides it, so arms share it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from ...code_data.perturb.kinds import KINDS
from ...common.errors import UserError
from ...common.files import digest, locked
from ...data_mix.totals import apportion
from ...eval.results import RunKey
from ...train.finetune.feed import Portion
from ...train.record import Record, saved_steps
from ...train.settings import TrainSettings
from .bases import Base, open_base
from .data import Prepared, Sets
from .settings import Finetune, Stage


@dataclass(frozen=True)
class PlannedStage:
    stage: Stage
    prepared: list[Prepared]
    portions: list[Portion]
    settings: TrainSettings

    @property
    def step_tokens(self) -> float:
        """On average."""
        tokens = sum(samples.counts["tokens"] * taken / len(samples) for samples, taken in self.portions)
        return self.settings.batch_size * tokens / sum(taken for _, taken in self.portions)


@dataclass(frozen=True)
class Plan:
    settings: Finetune
    bases: dict[str, Base]
    held_out: dict[str, Path]
    stages: dict[tuple[str, str], list[PlannedStage]]  # by model and arm

    def records(self, run: RunKey) -> list[Record]:
        """The base model's, which only names a folder for its scores, and then each stage's."""
        chain = [self.bases[run.model].identity]
        for planned in self.stages[run.model, run.arm]:
            data = [{"content": samples.fingerprint, "samples": taken} for samples, taken in planned.portions]
            train = planned.settings.identity() | {"steps": planned.settings.steps}
            del train["tokens"]  # only a bound, as samples are shorter than rows
            stages = [*chain[-1].get("stages", ()), {"data": data, "train": train}]
            chain.append(chain[0] | {"stages": stages, "seed": run.seed})
        return [Record(self.settings.out / "_stages" / digest(settings), settings) for settings in chain]

    def compared(self, planned: PlannedStage) -> list[Path]:
        """The folders of all stages that ask for this one's precision, which may be `auto`."""
        return [
            record.folder
            for run in self.settings.runs
            for other, record in zip(self.stages[run.model, run.arm], self.records(run)[1:], strict=True)
            if other.settings.precision == planned.settings.precision
        ]

    def state(self, run: RunKey) -> str:
        states = [record.state() for record in self.records(run)[1:]] or ["finished"]
        return "failed" if "failed" in states else states[-1]

    def tuned(self, run: RunKey) -> Path | None:
        return self.records(run)[-1].folder if self.stages[run.model, run.arm] else None

    def has_weights(self, run: RunKey) -> bool:
        tuned, stages = self.tuned(run), self.stages[run.model, run.arm]
        return not tuned or stages[-1].settings.steps in saved_steps(tuned)


def plan_finetune(settings: Finetune) -> Plan:
    """Check the models and prepare every arm's samples, so that a fault shows before training."""
    if not settings.llm and (
        kinds := [p.perturb for p in settings.parts if p.perturb and KINDS[p.perturb].generated]
    ):
        raise UserError(f"{kinds[0]} is written by a language model: give llm.server and llm.model")
    folder = settings.out / "_data"
    with locked(folder, wait=True):
        sets = Sets(settings, folder)
        bases = {name: open_base(base, folder) for name, base in settings.bases.items()}

        def planned(base: Base, arm: str, stage: Stage) -> PlannedStage:
            tuning = settings.tuning(stage)
            seq_len = min(tuning.seq_len, base.context)
            prepared = [sets.prepare(part, base.vocabulary, seq_len) for part in stage.data]
            for part, one in zip(stage.data, prepared, strict=True):
                if not len(one.samples):
                    advice = "raise train.seq_len"
                    if seq_len == base.context:
                        advice = f"{base.name} reads no more, so use shorter prompts or another model"
                    raise UserError(f"{part.label}: every prompt fills all {seq_len} tokens; {advice}")
            taken = _taken(arm, stage, [len(one.samples) for one in prepared])
            portions = [Portion(one.samples, count) for one, count in zip(prepared, taken, strict=True)]
            return PlannedStage(stage, prepared, portions, tuning.resolve(sum(taken), seq_len))

        stages = {
            (model, arm): [planned(base, arm, stage) for stage in stages]
            for model, base in bases.items()
            for arm, stages in settings.arms.items()
        }
    return Plan(settings, bases, sets.held_out, stages)


def _taken(arm: str, stage: Stage, sizes: list[int]) -> list[int]:
    """How many samples each part gives to an epoch."""
    weights = [Fraction(str(part.share or size)) for part, size in zip(stage.data, sizes, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    most = min(math.floor(size / share) for size, share in zip(sizes, shares, strict=True))
    if (total := stage.samples or most) > most:
        held = "; ".join(f"{part.label} has {size:,}" for part, size in zip(stage.data, sizes, strict=True))
        raise UserError(f"arms.{arm}: asks for {total:,} samples, and at most {most:,} can be drawn ({held})")
    quotas = {str(number): share * total for number, share in enumerate(shares)}
    taken = list(apportion(quotas, total, dict.fromkeys(quotas, 0)).values())
    if 0 in taken:
        raise UserError(f"arms.{arm}: {stage.data[taken.index(0)].label} gets none of the {total:,} samples")
    return taken
