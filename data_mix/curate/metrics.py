"""What the built-in rules measure. A metric gives a number, or the reason to drop as a string."""

import re
from collections.abc import Callable
from itertools import filterfalse

from ...common.overlap import distinct, ngram_hashes
from ...common.programs import BLANKS
from .documents import Document, kind_of_path

_LETTERS = bytes(byte for byte in range(256) if byte > 127 or chr(byte).isalpha())
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r\f\x1b"))
_GENERATED = re.compile(
    r"@generated|<auto-?generated"
    r"|^\W*(?:auto(?:matically)?[- ]?generated|(?-i:G)enerated) (?:by|from|with|using|file)\b"
    r"|\bthis (?:\w+ )?(?:file|code|module|header) (?:is|was|has been) "
    r"(?:auto(?:matically)?[- ]?|machine[- ])?generated"
    r"|generated\b.{0,120}\s{0,8}.{0,40}\bdo not (?:edit|modify)|do not (?:edit|modify)\b.{0,120}generated",
    re.MULTILINE | re.IGNORECASE,
)
_STOP_WORDS = frozenset(("the", "be", "to", "of", "and", "that", "have", "with"))
# The grammars do not expand macros or follow #if, so sound files in these languages show errors too.
_ERROR_WEIGHTS = {"c": 0.1, "cpp": 0.1, "csharp": 0.25}


def size(document: Document) -> float:
    """Bytes that are not blank, so a Chinese or Thai character counts as three."""
    return document.program.size if document.program else len(document.encoded.translate(None, BLANKS))


def generated(document: Document) -> float:
    """1 if the head of a source file says that a program wrote it."""
    head = document.text[:2000]
    is_file = document.program or kind_of_path(document.path) in ("style", "page")
    return bool(is_file and "generated" in head.lower() and _GENERATED.search(head))


def packed_share(document: Document) -> float:
    """The share of the text in long lines of ASCII with hardly a space, as in minified code."""
    lines = (line for line in document.text.split("\n") if len(line) > 500)
    packed = (
        line for line in lines if line.count(" ") < len(line) / 12 and len(line.encode()) < 1.1 * len(line)
    )
    return sum(map(len, packed)) / max(len(document.text), 1)


def letter_share(document: Document) -> float:
    filled = document.encoded.translate(None, BLANKS)
    return 1 - len(filled.translate(None, _LETTERS)) / max(len(filled), 1)


def garbled_share(document: Document) -> float:
    """The share of control characters, and of the marks that wrong decoding leaves."""
    controls = len(document.encoded) - len(document.encoded.translate(None, _CONTROLS))
    return (controls + document.text.count("\ufffd")) / max(len(document.text), 1)


def syntax_errors(document: Document) -> float:
    """The weighted share of lines with an error. Python's grammar is exact enough that any error gives 1."""
    if not (program := document.program):
        return 0
    if program.language == "python":
        return program.error_share > 0
    return program.error_share * _ERROR_WEIGHTS.get(program.language, 1)


def distinct_share(document: Document) -> float:
    """The share of the first 10,000 ten-word runs that are new."""
    grams = ngram_hashes(document.words[:10_009], 10)
    return len(distinct(grams)) / len(grams) if len(grams) else 1


def gopher_quality(document: Document) -> float | str:
    """Gopher's rules for English prose (Rae et al., 2021), under datatrove's names, with none on length."""
    text = document.text
    if not (words := text.split()):
        return 0
    letterless = [word for word in filterfalse(str.isalpha, words) if not any(map(str.isalpha, word))]
    symbols = [word for word in letterless if not any(map(str.isalnum, word))]
    if len(symbols) == len(words):
        return "gopher_short_doc"
    length = (len("".join(words)) - len("".join(symbols))) / (len(words) - len(symbols))
    lines = [line.strip() for line in text.splitlines()]
    broken = {
        "below_avg_threshold": length < 3,
        "above_avg_threshold": length > 10,
        "too_many_hashes": text.count("#") / len(words) > 0.1,
        "too_many_ellipsis": (text.count("...") + text.count("…")) / len(words) > 0.1,
        "too_many_bullets": sum(line.startswith(("•", "-")) for line in lines) / len(lines) > 0.9,
        "too_many_end_ellipsis": sum(line.endswith(("...", "…")) for line in lines) / len(lines) > 0.3,
        "below_alpha_threshold": (len(words) - len(letterless)) / len(words) < 0.6,
        "enough_stop_words": len(_STOP_WORDS.intersection(words)) < 2,
    }
    return next((f"gopher_{name}" for name, is_broken in broken.items() if is_broken), 0)


def gopher_repetition(document: Document) -> float | str:
    """Its rules on repeated paragraphs and lines. `distinct_share` does the work of those on n-grams."""
    text = document.text
    pieces = {"para": re.split(r"\n\n+", text.strip()), "line": re.split(r"\n+", text)}
    for unit, every in pieces.items() if text.strip() else ():
        once = set(every)
        if (len(every) - len(once)) / len(every) > 0.3:
            return f"gopher_dup_{unit}_frac"
        if (sum(map(len, every)) - sum(map(len, once))) / len(text) > 0.2:
            return f"gopher_dup_{unit}_char_frac"
    return 0


METRICS: dict[str, Callable[[Document], float | str]] = {
    metric.__name__: metric
    for metric in (
        size, generated, packed_share, letter_share, garbled_share, syntax_errors, distinct_share,
        gopher_quality, gopher_repetition,
    )
}  # fmt: skip
