"""Grading responses that were made elsewhere."""

from collections.abc import Iterator
from itertools import tee
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.files import refuse_overwrite
from ..common.progress import progress
from ..common.records import Record, find_files, read_records, write_records
from ..common.settings import suggest
from .math_answers import grade_math
from .settings import built_in
from .tasks.templates import FILTERS, as_text, field


def grade_file(task: str, source: str | Path, out: str | Path) -> tuple[int, int]:
    """Add `correct` to records with `answer` and `response`. Returns how many are correct, of how many."""
    known = [name for name, settings in built_in().items() if settings.get("grader") == "math"]
    if task.lower() not in known:
        raise UserError(f"cannot grade {task!r}; {suggest(task, known)}")
    refuse_overwrite(find_files(source), [Path(out)])
    records, again = tee(read_records(source))
    correct = 0

    def graded() -> Iterator[dict[str, Any]]:
        nonlocal correct
        answered = False
        with progress("grading", "responses") as advance:
            for record, verdict in zip(records, grade_math(map(_pair, again)), strict=True):
                correct += verdict
                advance(1)
                answered |= field(record, "response") is not None
                yield record.fields | {"correct": verdict}
        if not answered:
            raise UserError(f"{source}: holds no response")

    total = write_records(out, graded())
    return correct, total


def _pair(record: Record) -> tuple[str, str]:
    gold, response = field(record, "answer"), field(record, "response")
    for name, value in (("answer", gold), ("response", response)):
        if isinstance(value, list | dict):
            raise UserError(f"{record.place}: {name} should be one text, not {value!r:.60}")
    # The datasets' own answer fields hold whole solutions.
    if not (gold := FILTERS["boxed"](FILTERS["after_hashes"](as_text(gold)))):
        raise UserError(f"{record.place}: the answer is empty")
    return gold, as_text(response)
