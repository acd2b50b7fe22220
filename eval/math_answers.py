"""Whether a response gives a gold answer, by math-verify."""

import logging
import re
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import chain
from typing import Any

from ..common.errors import require
from ..common.workers import batched, map_ordered
from .tasks.templates import last_boxed

SECONDS = 3  # for each response
ALONE = 2  # seconds of grading before workers are worth their start
CHUNK = 200
TAIL = 4000  # characters of a response that are searched; math-verify's patterns are slow on long text
DRESSING = re.compile(r"\\?\$|(?<!\\)\\! *|^\s*\\[(,; ]|(?<!\\)\\[),; ]\.?\s*$")  # math mode and spacing
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
CHINESE = re.compile(r"[\u3000-\u9fff\uff00-\uffef]+")  # math-verify finds no number that touches these
SCIENTIFIC = re.compile(r"(?<![\w.])\$?(-?\d++\.?\d*+)e\+?(-?\d+)\b\$?")  # to it, the e of 4.5e33 is Euler's
WORD = re.compile(rf"(?<![^\s*(])(?!and\b|(?:arc)?(?:sin|cos|tan)|log|sqrt)[A-Za-z]{{3}}|{CHINESE.pattern}")
# To math-verify, 3t^2+2t ends in two tonnes.
LAST_LETTER = re.compile(r"(?<=[\d}\s])(?:[cdghlmost]s?|ab|bc)$")
WITH_UNIT = re.compile(rf"({NUMBER.pattern}) *(?:[msg]|\\mathrm\{{.*\}})")
TOKENS = re.compile(r"</?answer>|</s>|<eos>|<\|\w+\|>|\r")
NEXT_QUESTION = re.compile(r"\n(?:Question|Problem|Q):")
MARK = re.compile(r"(?:####|(?i:final answer)\**:)(?!.*(?i:final answer)\**:)(.*\S)")
ANNOUNCED = re.compile(r".*\b(?i:answer)\**(?: is:?|:)(.*\S)")
SPELLINGS = str.maketrans("−０１２３４５６７８９\xa0\u202f", "-0123456789  ")


def grade_math(pairs: Iterable[tuple[str, str]]) -> Iterator[bool]:
    """`same_answer` for each (gold, response), in order, on all cores."""
    require("eval", "math_verify")
    pairs, until = iter(pairs), time.monotonic() + ALONE
    while time.monotonic() < until and (pair := next(pairs, None)):
        yield same_answer(*pair)
    yield from chain.from_iterable(map_ordered(_grade_chunk, batched(pairs, CHUNK, lambda _: 1)))


def _grade_chunk(pairs: list[tuple[str, str]]) -> list[bool]:
    return [same_answer(gold, response) for gold, response in pairs]


def same_answer(gold: str, response: str) -> bool:
    """`gold` is the bare answer. Call it in a main thread, as it keeps time with a signal."""
    # It warns that its own time limit is off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    import_module("math_verify")  # before the clock starts, as it can take seconds
    try:
        with _time_limit():
            gold = _bare(gold.translate(SPELLINGS))
            stated, response = _stated_answer(TOKENS.sub(" ", response.translate(SPELLINGS)))
            if gold and gold == _bare(response if stated is None else stated):
                return True
            wanted = _parse(gold)
            if stated is None:
                return _equal(wanted, _search(response))
            # With words, as in "18 eggs" or "she makes $18 a day", the answer is a part of it.
            return _equal(wanted, _parse(stated)) or (
                bool(WORD.search(stated)) and _equal(wanted, _search(f"Answer: {stated}"))
            )
    except _TooSlow:
        return False


def _stated_answer(response: str) -> tuple[str | None, str]:
    """The answer that a response marks as such, if any, and the text to search if there is none."""
    response = response.rpartition("</think>")[2].strip() or response
    # A base model that is not stopped goes on to a question of its own.
    for text in dict.fromkeys([NEXT_QUESTION.split(response, 1)[0], response]):
        last_line = text.rstrip().rpartition("\n")[2][-TAIL:]
        if marked := MARK.search(last_line):
            return last_boxed(marked[1]) or marked[1].strip("* "), text
        if (boxed := last_boxed(text)) is not None:
            return boxed, text
        if hashed := re.findall(rf"#### *\$?({NUMBER.pattern}) *$", text, re.MULTILINE):
            return hashed[-1], text
        if announced := ANNOUNCED.match(last_line):
            return (None if WORD.search(announced[1]) else announced[1].strip("* ")), text[-TAIL:]
    alone = "\n" not in response and len(response) < TAIL and not WORD.search(response)
    return (response if alone and re.search(r"[\\^]", response) else None), response[-TAIL:]


def _bare(answer: str) -> str:
    answer = DRESSING.sub("", answer).strip().removesuffix(".").strip()
    answer = re.sub(r"(?<=\d)(?:\\,| )(?=\d{3}(?!\d))", "", answer)  # between thousands
    return SCIENTIFIC.sub(r"\1\\times10^{\2}", answer)


def _parse(answer: str) -> list[Any]:
    """All of it, as an expression or else as text. By default math-verify would settle for a part."""
    from math_verify import parse

    answer = _bare(answer)
    answer = counted[1] if (counted := WITH_UNIT.fullmatch(answer)) else LAST_LETTER.sub(r"{\g<0>}", answer)
    return parse(f"\\boxed{{{answer}}}", extraction_mode="first_match", parsing_timeout=None)


def _search(text: str) -> list[Any]:
    from math_verify import parse

    text = re.sub(r"-\$(?=\d)", "$-", CHINESE.sub(r" \g<0> ", text))
    return parse(SCIENTIFIC.sub(r"$\1\\times10^{\2}$", text), parsing_timeout=None)


def _equal(wanted: list[Any], found: list[Any]) -> bool:
    from math_verify import verify
    from sympy import Eq

    if not (wanted and found):
        return False
    gold, given = wanted[0], found[0]
    # To math-verify, two equations in which it finds no solution are equal.
    if isinstance(gold, Eq) and isinstance(given, Eq) and gold.lhs == given.lhs:
        wanted, found = [gold.rhs], [given.rhs]
    return verify(wanted, found, timeout_seconds=None) and not _small_and_unequal(wanted[0], found[0])


def _small_and_unequal(wanted: Any, found: Any) -> bool:
    """math-verify rounds to six places, so to it 1.6e-19 is 9.1e-31."""
    try:
        gold, given = (complex(number.doit().evalf()) for number in (wanted, found))
    except (AttributeError, TypeError, ValueError, ArithmeticError):
        return False
    return abs(gold) < 1e-3 and abs(gold - given) > 1e-3 * abs(gold) + 1e-100


class _TooSlow(BaseException):
    """Not an Exception, which math-verify and sympy would swallow."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """In CPU time, so that a busy machine changes no grade."""

    def stop(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
