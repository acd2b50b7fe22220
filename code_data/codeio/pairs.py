"""Pairs of input and output that are small and that reproduce."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ...common.cache import Cache
from ...common.sandbox import Call, Outcome, Sandbox
from ...common.threads import ordered_map
from .functions import Dropped, call

MAX_BYTES, MAX_ITEMS, MAX_STRING, MAX_NUMBER = 1024, 20, 100, 128  # the paper's; each is exclusive
MIN_PAIRS = 2
TRIES_PER_PAIR = 3
MAX_TIMEOUTS = 3  # for one function
HASH_SEEDS = 8  # a set of two strings keeps its order under all of them once in 128 times

# The generator runs after the reference code, whose imports and helpers it may use.
GENERATE = "{refcode}\nimport random\n{input_generator}"
Item = TypeVar("Item")


def cached_runs(
    path: Path, workers: int, work: Callable[[Item], Any], name: Callable[[Item], Any], items: Iterable[Item]
) -> Iterator[tuple[Item, Any]]:
    """Each item with `work(item)`, which is cached by `name(item)` unless it lacked a package."""

    def cached(item: Item) -> tuple[Item, Any]:
        if (result := cache.get(key := Cache.name(name(item)))) is None:
            result = work(item)
            if "missing package" not in str(result):
                cache.put(key, result)
        return item, result

    with Cache(path, delay=1) as cache:
        yield from ordered_map(cached, items, workers, ahead=512)


def size_fault(value: Any) -> str:
    """Why the paper's limits refuse a JSON value, if they do."""
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, RecursionError):
        return "not json"
    pending = [value]
    while pending and size < MAX_BYTES:
        value = pending.pop()
        if isinstance(value, list | dict):
            if len(value) >= MAX_ITEMS:
                return "too large"
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif len(str(value)) >= (MAX_STRING if isinstance(value, str) else MAX_NUMBER):
            return "too large"
    return "" if size < MAX_BYTES else "too large"


def make_pairs(
    function: dict[str, Any], sandboxes: Sequence[Sandbox], most: int, seed: int
) -> dict[str, Any]:
    """The function's `ios`, the `drops` among its samples, and the reason if it is `dropped` whole.

    The sandboxes differ in their seeds. Each call is a new process with its own copy of the input.
    """
    pairs: dict[str, dict[str, Any]] = {}
    drops: Counter[str] = Counter()
    try:
        for drawn in _inputs(function, sandboxes[0], most * TRIES_PER_PAIR, seed):
            if fault := _fault(drawn):
                drops[f"input: {fault}"] += 1
            elif not isinstance(drawn.value, dict):
                drops["input: not a dict"] += 1
            elif (name := json.dumps(drawn.value, sort_keys=True)) in pairs:
                drops["input: duplicate"] += 1
            elif fault := _fault(result := sandboxes[0].run(call(function, drawn.value))):
                drops[f"output: {fault}"] += 1
            else:
                pairs[name] = {"input": drawn.value, "output": result.value}
            if len(pairs) == most or drops["input: timeout"] + drops["output: timeout"] == MAX_TIMEOUTS:
                break
        if len(pairs) < min(MIN_PAIRS, most):
            raise Dropped(f"fewer than {MIN_PAIRS} pairs")
        for sandbox in sandboxes[1 : None if function["uses_sets"] else 2]:
            if not all(_reproduces(function, pair, sandbox) for pair in pairs.values()):
                raise Dropped("output changes between runs")
    except Dropped as reason:
        return {"ios": [], "drops": drops, "dropped": str(reason)}
    return {"ios": list(pairs.values()), "drops": drops, "dropped": ""}


def _inputs(function: dict[str, Any], sandbox: Sandbox, tries: int, seed: int) -> Iterator[Outcome]:
    if not function["input_generator"]:
        yield from (Outcome("ok", pair["input"]) for pair in function["ios"])
        return
    code = GENERATE.format_map(function)
    for number in range(tries):  # the sandbox seeds each call by its arguments
        yield sandbox.run(Call(code, "lambda *_: input_generator()", [seed, number]))


def _fault(outcome: Outcome) -> str:
    if outcome.status == "missing package":
        raise Dropped(f"missing package: {outcome.error}")
    if outcome.status == "output":  # the sandbox's limit on a value
        return "too large"
    return size_fault(outcome.value) if outcome.ok else outcome.status


def _reproduces(function: dict[str, Any], pair: dict[str, Any], sandbox: Sandbox) -> bool:
    """Exactly: a float that moves at all may move further the next time."""
    again = sandbox.run(call(function, pair["input"]))
    return again.ok and json.dumps(again.value, sort_keys=True) == json.dumps(pair["output"], sort_keys=True)
