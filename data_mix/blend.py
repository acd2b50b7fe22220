"""An arm's mixture as a Megatron data blend."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..common.errors import UserError
from ..common.files import write_text
from .mixture import Mixture

LINE = re.compile(rb"[\d.e-]+ \S+/megatron/\d+\n")


def megatron_blend(mixture: Mixture, totals: Mapping[str, int]) -> dict[Path, float]:
    """Each Megatron prefix's weight, where each pool has `totals` samples. No held-out document is in it."""
    samples = sum(totals.values())
    return {
        prefix: totals[pool.name] / samples * tokens / pool.tokens
        for pool in mixture.pools
        if totals[pool.name]
        for prefix, tokens in pool.megatron_prefixes().items()
    }


def write_blend(mixture: Mixture, path: str | Path) -> list[str]:
    """Write a file for Megatron's `--data-args-path`, and return what it cannot express, to tell the user.

    With a branch, `path` has the arm's own phase, and the trunk's blend is written beside it.
    """
    _refuse_other_file(path := Path(path))
    budget = mixture.budget
    notes = [
        "A blend holds the shares alone. Megatron cuts and orders samples in its own way, so its arms are "
        "not paired, and their totals are not exact."
    ]
    phases = {path: mixture.branch}
    if budget.trunk:
        trunk = path.with_stem(f"{path.stem}-trunk")
        _refuse_other_file(trunk)
        phases[trunk] = mixture.trunk
        notes.append(
            f"A blend has one phase. Train the first {budget.trunk:,} sequences on {trunk} and the other "
            f"{budget.samples - budget.trunk:,} on {path}. The second may repeat samples of the first."
        )
    if budget.simulated_tokens:
        notes.append("A blend reads whole pools: simulate_tokens has no effect on it.")
    for file, phase in phases.items():
        blend = megatron_blend(mixture, phase.totals)
        for prefix in blend:
            if len(str(prefix).split()) > 1:
                raise UserError(
                    f"{prefix}: Megatron splits a blend at spaces, so set `data:` to a path with none"
                )
        write_text(file, "".join(f"{weight!r} {prefix}\n" for prefix, weight in blend.items()))
    return notes


def _refuse_other_file(path: Path) -> None:
    """Only an earlier blend, or an empty file, is replaced."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; name a file, such as {path / 'blend.txt'}")
    if path.is_file():
        with path.open("rb") as file:
            if all(map(LINE.fullmatch, iter(lambda: file.readline(2**16), b""))):
                return
    if path.exists():
        raise UserError(f"{path}: is in the way, and `export --blend` did not write it; choose another --out")
