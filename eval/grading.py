"""Grading generated answers: by text, as mathematics, or by running them in the sandbox."""

import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import partial

import numpy as np

from ..common.errors import require
from ..common.predictions import judge
from ..common.progress import progress
from ..common.records import Record
from ..common.sandbox import Call, Check, Limits, Program, Sandbox
from ..common.threads import ordered_map
from ..common.values import same_value
from .instructions import follows
from .math_answers import grade_math
from .settings import Task
from .tasks.items import Benchmark, Item
from .tasks.templates import as_list, field, render

# LeetCode's judge has these in scope, and its solutions rely on that.
PRELUDE = "".join(
    f"from {module} import *\nimport {module}\n"  # in this order, or bisect would be the function
    for module in ("bisect", "collections", "functools", "heapq", "itertools", "math", "string", "typing")
) + "import re, sys\nfrom builtins import pow\nsys.setrecursionlimit(50_000)\n"  # fmt: skip


def check_graders(benchmarks: Sequence[Benchmark]) -> None:
    """Raise UserError if this machine cannot grade what these tasks generate."""
    graders = {benchmark.task.grader for benchmark in benchmarks if benchmark.generates}
    if "math" in graders:
        require("eval", "math_verify")
    if "judge" in graders:
        require("llm", "openai")
    if "instructions" in graders:
        require("eval", "pycld2")
        for benchmark in benchmarks:
            for item in benchmark.items if benchmark.task.grader == "instructions" else ():
                follows(item.record, "")  # refuses a record that lacks them
    if graders & {"program", "cases", "prediction"}:
        Sandbox(workers=1).close()


def grade(task: Task, items: Sequence[Item], responses: Sequence[Sequence[str]]) -> list[list[bool]]:
    """Whether each of each item's responses is right."""
    pairs = [(item, text) for item, texts in zip(items, responses, strict=True) for text in texts]
    verdicts = []
    with progress(f"{task.name}, grading", "responses", len(pairs)) as advance:
        for verdict in _verdicts(task, pairs):
            verdicts.append(verdict)
            advance(1)
    in_order = iter(verdicts)
    return [[next(in_order) for _ in texts] for texts in responses]


def _verdicts(task: Task, pairs: list[tuple[Item, str]]) -> Iterator[bool]:
    if task.grader == "exact":
        yield from (_plain(item.gold) == _plain(text) for item, text in pairs)
    elif task.grader == "math":
        yield from grade_math((item.gold, text) for item, text in pairs)
    elif task.grader == "instructions":
        yield from (follows(item.record, text) for item, text in pairs)
    else:
        with Sandbox(Limits(seconds=task.seconds)) as sandbox:
            yield from ordered_map(partial(_passes, task, sandbox), pairs, sandbox.workers, ahead=64)


def _plain(text: str) -> list[str]:
    return text.strip().removesuffix(".").casefold().split()


def _passes(task: Task, sandbox: Sandbox, pair: tuple[Item, str]) -> bool:
    record, code = pair[0].record, pair[1]
    if task.grader == "prediction":
        question = {name: field(record, name) for name in ("kind", "output_json", "refcode", "funcname")}
        return judge(question, code, sandbox).status == "correct"
    if task.program:
        return sandbox.run(
            Check(render(task.program, Record(record.fields | {"response": code}, record.place)))
        ).ok
    cases, function = field(record, "cases"), task.layout == "livecodebench" and record.fields["function"]
    for case in cases() if callable(cases) else as_list(cases, "cases", record):
        if function:
            arguments = [json.loads(line) for line in case["input"].splitlines()]
            outcome = sandbox.run(Call(PRELUDE + code, function, arguments))
            same = same_value(outcome.value, json.loads(case["output"]))
        else:
            outcome = sandbox.run(Program(code, case["input"].replace("\r\n", "\n")))
            wanted, printed = case["output"].split(), outcome.stdout.split()
            same = len(wanted) == len(printed) and all(map(_same_word, wanted, printed))
        if not (outcome.ok and same):
            return False
    return True


def _same_word(wanted: str, printed: str) -> bool:
    """Whole numbers are exact. Where the answer has a decimal point, it may be off by 1e-6."""
    try:
        if wanted == printed or "." not in wanted:
            return wanted == printed
        return abs(Decimal(wanted) - Decimal(printed)) <= max(abs(Decimal(wanted)), Decimal(1)) / 10**6
    except ArithmeticError:
        return False


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def chance(task: Task, items: Sequence[Item], responses: Sequence[Sequence[str]] | None = None) -> np.ndarray:
    """What each item scores with a random choice, or with the answer to another item of its group.

    That answer is the gold text or, in groups where they score more, the model's own `responses`:
    always saying 2, or `f([])`, beats a random gold answer without reading the question.
    """
    if task.choices:
        return np.array([item.answers.count(item.answers[item.right]) / len(item.answers) for item in items])
    scores = np.zeros(len(items))
    if not task.has_answers:
        return scores
    others = other_items(items)
    given = [responses[other][: task.pass_at] if responses and other is not None else [] for other in others]
    lucky = np.array(list(map(any, grade(task, items, given)))) if responses else scores.copy()
    for group in _groups(items):
        counts = Counter(items[index].gold for index in group).values()
        hits = sum(n * (1 - (1 - (n - 1) / max(len(group) - 1, 1)) ** task.pass_at) for n in counts)
        scores[group] = max(hits / len(group), lucky[group].mean())
    return scores


def other_items(items: Sequence[Item]) -> list[int | None]:
    """A fixed shuffle within each group, in which no item keeps its place. None for an item alone."""
    others: dict[int, int] = {}
    for group in _groups(items):
        random.Random(0).shuffle(group)
        others |= dict(zip(group, group[1:] + group[:1], strict=True))
    return [None if others[index] == index else others[index] for index in range(len(items))]


def _groups(items: Sequence[Item]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[item.group].append(index)
    return list(groups.values())
