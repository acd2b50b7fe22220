"""Plain measures of a document, for the audit. None of them plays any part in picking."""

import re
from collections.abc import Callable

from ..common.programs import find_program

SYMBOL = re.compile(r"[^\w\s.,:;?!'\"“”‘’。，、：；？！]|_")
RELATION = re.compile(
    r"[<>=]+|[≤≥≠≈≡→⇒⇔⟹]|\\(?:[lgn]eq?|approx|equiv|cong|implies|iff|(?:R|Longr|Leftr)ightarrow)(?![a-zA-Z])"
)
FENCE = re.compile(r"^```.*$", re.MULTILINE)
STATEMENTS = re.compile(r"(?:^[^$\\\n]*[)\]\d];[ \t\r]*\n){3}", re.MULTILINE)
MIN_PROGRAM = 20  # non-blank bytes; a lone equation is a program in several languages


def symbol_density(text: str) -> float:
    """The share of non-blank characters that are not letters, digits or a sentence's punctuation."""
    return len(SYMBOL.findall(text)) / max(sum(map(len, text.split())), 1)


def steps(text: str) -> float:
    """Derivation steps, counted as equalities, inequalities and implications."""
    return len(RELATION.findall(text))


def indented(text: str) -> float:
    lines = [line for line in text.splitlines() if line.strip()]
    return sum(line[0].isspace() for line in lines) / max(len(lines), 1)


MEASURES: dict[str, Callable[[str], float]] = {
    "Symbols, % of characters": lambda text: 100 * symbol_density(text),
    "Derivation steps": steps,
    "Steps in 1,000 characters": lambda text: 1000 * steps(text) / max(len(text), 1),
    "Indented lines, %": lambda text: 100 * indented(text),
    "Length in characters": len,
}


def is_program(text: str) -> bool:
    """Whether all of it, less any Markdown fences, parses in one of the ten languages."""
    program = find_program(FENCE.sub("", text))
    return bool(program and not program.error_share and program.size >= MIN_PROGRAM)


def holds_code(text: str) -> bool:
    """Whether it has a fenced block, or three lines in a row that end as statements do."""
    return bool(FENCE.search(text) or STATEMENTS.search(text + "\n"))
