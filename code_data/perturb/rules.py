"""The seven rule perturbations."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from random import Random

from .code import Code, Edit, edited, parse_code
from .comments import find_comments, remove_comments, swap_comments
from .rename import rename_variables
from .words import KEYWORDS, replacements

Piece = tuple[str, str]  # code, and its language
WORD = re.compile(rb"[\w\x80-\xff]+")
QUOTE = re.compile(rb"""["'`]|<<<""")
MACRO_TEXT = re.compile(rb"""//.*|(["'])(?:[^\\\n]|\\.)*?\1""")
C_LITERAL = re.compile(rb"""(["'])(?:[^\\\n]|\\.)*?\1""")
WHITESPACE = b" \t\n\r\f\v"
LITERAL = re.compile(
    r"(?!concatenated).*(string|string_literal|char(acter)?_literal|rune_literal|string_expression)$|(here|now)doc$"
)
# The named nodes that are keywords. Any other is a name, as in `row.class`, or text.
KEYWORD_NODES = re.compile(
    r"true|false|none|null|this|super|self|crate|auto|import|boolean|(null|boolean)_literal|\w*(specifier|modifier)"
    r"|(primitive|predefined|boolean|void|implicit|cast)_type"
)


def perturb_samples(kind: str, samples: Iterable[Sequence[Piece]], seed: int = 0) -> list[list[str | None]]:
    """Each sample's pieces of code after a rule, with None for a piece that does not parse.

    Only `swap-comments-global` looks beyond one sample: it swaps among those given.
    """
    parsed, results, comments = [], [], []
    for pieces in samples:
        codes = [parse_code(*piece) for piece in pieces]
        good = [code for code in codes if code]
        parsed.append([bool(code) for code in codes])
        if kind == "swap-comments-global":
            comments.append([(code.source, find_comments(code)) for code in good])
        else:
            unparsed = " ".join(text for (text, _), code in zip(pieces, codes, strict=True) if not code)
            results.append(_apply(kind, good, unparsed.encode(), seed))
    if comments:
        results = swap_comments(comments, Random(seed))
    return [
        [next(new).decode() if ok else None for ok in oks]
        for oks, new in zip(parsed, map(iter, results), strict=True)
    ]


def perturb_code(kind: str, text: str, language: str, seed: int = 0) -> str | None:
    """One program after a rule, or None if it does not parse."""
    return perturb_samples(kind, [[(text, language)]], seed)[0][0]


def _apply(kind: str, codes: list[Code], unparsed: bytes, seed: int) -> list[bytes]:
    match kind:
        case "rename-variables":
            return rename_variables(codes, unparsed)
        case "swap-comments-local":
            rng = Random(b"".join([b"%d" % seed, *(code.source for code in codes)]))
            return swap_comments([[(code.source, find_comments(code)) for code in codes]], rng)[0]
        case "remove-comments":
            return [remove_comments(code) for code in codes]
        case "strip-whitespace":
            return [strip_whitespace(code) for code in codes]
        case "keywords-nonsense" | "keywords-foreign":
            return [replace_keywords(code, replacements(kind == "keywords-foreign", seed)) for code in codes]
    raise ValueError(f"{kind!r} is not a rule")


def strip_whitespace(code: Code) -> bytes:
    """All of it, except in string and character literals."""
    source, pieces, position = code.source, [], 0
    for match, node in code.find(QUOTE):
        if match.start() < position:
            continue
        literal = node if _is_literal(node.type) else node.parent
        if literal and _is_literal(literal.type):
            start, end = max(position, literal.start_byte), literal.end_byte
        elif node.type == "preproc_arg" and (quoted := C_LITERAL.match(source, match.start(), node.end_byte)):
            start, end = quoted.span()
        else:
            continue
        pieces += [source[position:start].translate(None, WHITESPACE), source[start:end]]
        position = end
    return b"".join([*pieces, source[position:].translate(None, WHITESPACE)])


@cache
def _is_literal(kind: str) -> bool:
    return bool(LITERAL.match(kind))


def replace_keywords(code: Code, words: Mapping[bytes, bytes]) -> bytes:
    """Only where the parser read a keyword. A word that the program already uses gets a trailing _."""
    source, used, edits = code.source, set(WORD.findall(code.source)), list[Edit]()
    for match, node in code.find(_keyword_pattern(code.language)):
        if node.type == "preproc_arg":  # not parsed: a macro's code, or the words of #error or #region
            texts = MACRO_TEXT.finditer(source, *node.byte_range)
            is_macro = bool(node.parent and node.parent.type.endswith("_def"))
            is_keyword = is_macro and not any(text.start() < match.start() < text.end() for text in texts)
        elif node.type == "identifier":  # nor are the arguments of Rust's macros
            is_keyword = code.language == "rust" and node.byte_range == match.span()
        elif node.is_named:
            is_keyword = node.byte_range == match.span() and bool(KEYWORD_NODES.fullmatch(node.type))
        else:  # `not in` and `yield from` are one token
            is_keyword = not node.type.startswith(("#", "@"))
        if is_keyword:
            word = words.get(match[0]) or words[match[0].lower()]
            while word in used:
                word += b"_"
            edits.append((*match.span(), word))
    return edited(source, edits)


@cache
def _keyword_pattern(language: str) -> re.Pattern[bytes]:
    words = b"|".join(sorted(KEYWORDS[language]))
    return re.compile(rb"\b(?:%s)\b" % words, re.IGNORECASE if language == "php" else 0)
