"""Items: a task's records as prompts and answers, each with its few-shot examples."""

import heapq
import string
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from ...common.errors import UserError
from ...common.files import digest
from ...common.records import Record
from ..settings import EvalSettings, Task
from .reading import read_split, task_sources
from .templates import SLOT, as_list, field, render, render_list

BETWEEN_EXAMPLES = "\n\n"
PLACE = ("_subset", "_folder")
WHERE = {"source", "hub", "stem", "subset", "split", "revision", "shots_source", "shots_split", "like"}
WHERE |= {"judges", "replies"}


@dataclass
class Item:
    id: str
    group: str
    prompt: str
    answers: list[str]  # the gold answer, or every choice, each with its separator
    right: int  # the gold one of `answers`
    gold: str  # what a grader compares with
    record: Record
    shots: tuple[str, ...] = ()

    @property
    def example(self) -> str:
        return self.prompt + self.answers[self.right].rstrip() + BETWEEN_EXAMPLES


@dataclass
class Benchmark:
    """A task with its items, ready for any model."""

    task: Task
    items: list[Item]
    generates: bool

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides a model's scores, and not of where the files lie."""
        items = []
        for item in self.items:
            graded = item.record.fields.items() if self.generates else ()
            fields = {key: str(value) for key, value in graded if key not in PLACE and not callable(value)}
            items.append(
                digest([item.id, item.group, item.shots, item.prompt, item.answers, item.right, fields])
            )
        judges = [[judge.model, judge.temperature] for judge in self.task.judges]
        return digest([self.task.model_dump(exclude=WHERE), judges, self.generates, items])


def load_benchmarks(settings: EvalSettings) -> list[Benchmark]:
    """Read and check every task's items. It needs no model, so a fault shows before any work."""
    return [
        Benchmark(task, load_items(task, settings.folder, settings.limit), task.generates(settings.generate))
        for task in settings.tasks
    ]


def benchmark_texts(tasks: EvalSettings | Sequence[Task | str]) -> dict[str, list[str]]:
    """For overlap checks: the fields in each item's prompt, and its right choice, whatever the `limit`."""
    settings = (
        tasks if isinstance(tasks, EvalSettings) else EvalSettings.model_validate({"tasks": list(tasks)})
    )
    texts = {}
    for task in settings.tasks:
        texts[task.name] = [
            _own_words(task, item.record) + (item.answers[item.right] if task.choices else "")
            for item in _read(task, task_sources(task, settings.folder)[0], task.split)
        ]
    return texts


def load_items(task: Task, folder: Path | None = None, limit: int | None = None) -> list[Item]:
    source, shots_source = task_sources(task, folder)
    items = _read(task, source, task.split)
    if task.shots:
        _give_shots(
            task, items, _read(task, shots_source, task.shots_split or "train") if shots_source else items
        )
    return _sample(items, limit) if limit else items


def _sample(items: list[Item], count: int) -> list[Item]:
    """Chosen by a hash, because files are often sorted by subject or difficulty, and kept in their order."""
    chosen = heapq.nsmallest(count, range(len(items)), key=lambda index: digest(items[index].prompt))
    return [items[index] for index in sorted(chosen)]


def _give_shots(task: Task, items: list[Item], examples: list[Item]) -> None:
    """Items share their examples, so that those are read once. A spare one stands in for the item itself."""
    pools: dict[str, dict[str, Item]] = defaultdict(dict)
    for example in examples:
        pools[example.group if task.shots_by_group else ""].setdefault(example.prompt, example)
    chosen = {group: _sample(list(pool.values()), task.shots + 1) for group, pool in pools.items()}
    texts = {group: [(shot.prompt, shot.example) for shot in pool] for group, pool in chosen.items()}
    for item in items:
        group = item.group if task.shots_by_group else ""
        pool = texts.get(group, [])
        if len(pool) < task.shots:
            among = f" in group {group!r}" if group else ""
            raise UserError(
                f"{task.name}: has {len(pool)} examples{among} for {task.shots} shots; lower shots"
            )
        item.shots = tuple(text for prompt, text in pool if prompt != item.prompt)[: task.shots]


def _read(task: Task, source: str, split: str) -> list[Item]:
    items = []
    for number, record in enumerate(read_split(task, source, split)):
        group = render(task.group, record).strip() if task.group else ""
        if _wanted(group, task.groups):
            items.append(_item(task, record, render(task.id, record) if task.id else str(number), group))
    if not items:
        among = f" in groups {', '.join(task.groups)}" if task.groups else ""
        raise UserError(f"{source}: has no items of {task.name}{among}")
    return items


def _wanted(group: str, patterns: list[str]) -> bool:
    kept = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    dropped = any(fnmatchcase(group, pattern[1:]) for pattern in patterns if pattern.startswith("!"))
    return not dropped and any(fnmatchcase(group, pattern) for pattern in kept)


def _item(task: Task, record: Record, name: str, group: str) -> Item:
    prompt, right = render(task.prompt, record), 0
    answers = [render(task.answer, record)] if task.answer else []
    if task.choices:
        choices = render_list(task.choices, record)
        answers, right = choices, _right_choice(task, record, choices, answers)
    if not _own_words(task, record).strip():
        raise UserError(f"{record.place}: the prompt's fields are empty")
    separator = ("" if prompt[-1].isspace() else " ") if task.separator is None else task.separator
    if separator == " ":
        answers = [answer.strip(" ") for answer in answers]
    if answers and not (answers[right].strip() and all(separator + answer for answer in answers)):
        raise UserError(f"{record.place}: an answer is empty")
    gold = render(task.gold, record) if task.gold else "".join(answers[right : right + 1])
    if task.program:
        render(task.program, Record(record.fields | {"response": ""}, record.place))
    if task.grader == "cases" and not callable(cases := field(record, "cases")):
        _check_cases(as_list(cases, "cases", record), record)
    try:
        "".join([name, group, prompt, *answers]).encode()
    except UnicodeEncodeError:
        raise UserError(f"{record.place}: holds half of a surrogate pair") from None
    return Item(name, group, prompt, [separator + answer for answer in answers], right, gold, record)


def _own_words(task: Task, record: Record) -> str:
    """The prompt without what all items share."""
    return render(
        "\n".join(slot[0] for slot in SLOT.finditer(task.prompt) if slot[1] != "how_to_answer"), record
    )


def _right_choice(task: Task, record: Record, choices: list[str], answer: list[str]) -> int:
    if len(choices) < 2:
        raise UserError(f"{record.place}: needs at least two choices, and has {len(choices)}")
    if not task.label:
        texts = [choice.strip() for choice in choices]
        if answer[0].strip() not in texts:
            raise UserError(
                f"{record.place}: the answer {answer[0]!r:.60} is none of the choices; "
                "if it is a letter or an index, give it as label"
            )
        return texts.index(answer[0].strip())
    label = render(task.label, record).strip().removesuffix(".0").upper()
    for labels in (list(map(str, range(len(choices)))), list(string.ascii_uppercase[: len(choices)])):
        if label in labels:
            return labels.index(label)
    raise UserError(
        f"{record.place}: the label {label!r:.60} is neither a letter from A nor an index from 0 "
        f"of its {len(choices)} choices"
    )


def _check_cases(cases: list, record: Record) -> None:
    whole = (
        isinstance(case, dict) and all(isinstance(case.get(side), str) for side in ("input", "output"))
        for case in cases
    )
    if not cases or not all(whole):
        raise UserError(f"{record.place}: cases should be a list of {{input: text, output: text}}")
