"""The benchmarks that `moemix curate` keeps out of the data."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..common.errors import UserError
from ..common.records import find_files, read_records
from ..common.settings import suggest

ITEM_FIELDS = (
    "question", "problem", "prompt", "question_content", "description", "text", "code", "goal", "input",
)  # fmt: skip


def load_benchmarks(given: Iterable[str]) -> dict[str, list[str]]:
    """The items' texts, by benchmark. Each of `given` is a study file, a task's name, or record files.

    Records have their text in a usual field, or in the one named as `PATH:field`.
    """
    benchmarks: dict[str, list[str]] = {}
    for argument in given:
        for name, texts in _load(argument).items():
            # Two folders may each hold a test.jsonl.
            benchmarks[name if benchmarks.get(name, texts) == texts else f"{name} ({argument})"] = texts
    return benchmarks


def _load(argument: str) -> dict[str, list[str]]:
    from ..eval.settings import DIMENSIONS, built_in
    from ..eval.tasks.items import benchmark_texts
    from .study import load_study

    if argument.lower().endswith((".yaml", ".yml")):
        settings = load_study(argument).eval
        if not settings.tasks:
            raise UserError(f"{argument}: lists no eval.tasks, so there is nothing to keep out")
        return benchmark_texts(settings)
    # A task's name means the task, even beside a folder of that name: curation writes one called math.
    if argument in (names := [*built_in(), *DIMENSIONS]):
        return benchmark_texts([argument])
    if re.fullmatch(r"[\w-]+", argument) and not Path(argument).exists():
        raise UserError(f"--benchmark {argument}: is no file and no task; {suggest(argument, names)}")
    return _from_records(argument)


def _from_records(argument: str) -> dict[str, list[str]]:
    source, field = argument, None
    if ":" in argument and not Path(argument).exists():
        source, _, field = argument.rpartition(":")
    benchmarks: dict[str, list[str]] = {}
    for path in find_files(source):
        texts = []
        for record in read_records(path):
            key = record.key(field) if field else record.key(*ITEM_FIELDS)
            if key is None:
                raise UserError(
                    f"{record.place}: has no {field or 'question'} field; "
                    f"write {source}:FIELD with one of {record.names()}"
                )
            texts.append(record.text(key))
        if not texts:
            raise UserError(f"{path}: holds no benchmark items")
        name = path.name.partition(".")[0]
        benchmarks[str(path) if name in benchmarks else name] = texts
    return benchmarks
