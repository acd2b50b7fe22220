"""Whether a text is a program, in which language, and how much of it is code."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import syntax

if TYPE_CHECKING:
    from tree_sitter import Tree

MAX_BYTES = 1 << 20  # larger source files are nearly always generated, and are not parsed
HEAD = 16_000
SNIPPET = 1000  # a shorter program may hold no hint of its language, so every parser is tried
_JS = "function const let var => === !== console require exports document window prototype undefined this"
_C = "#include #define #ifndef #endif #pragma int void char unsigned struct typedef sizeof NULL -> .h> const"
# Tokens that hint at a language. They only set the order in which the parsers are tried.
_HINTS = {
    language: frozenset(tokens.split())
    for language, tokens in {
        "python": "def import from self elif None True False lambda print range len __name__ __init__ "
        "in not pass except with as ):",
        "c": f"{_C} printf malloc stdio",
        "cpp": f"{_C} :: std cout namespace template typename class public using auto nullptr virtual << "
        "iostream vector",
        "javascript": f"{_JS} import export from new async class log",
        "typescript": f"{_JS} import export from new async class log interface type readonly number any "
        "boolean",
        "java": "import package public private static final void class extends implements String System "
        "java println boolean throws Override int new out",
        "csharp": "using namespace public private static void class string System Console WriteLine var "
        "foreach readonly override internal get int new Main Linq",
        "go": "package func := fmt nil err import range chan defer Println Printf type main",
        "rust": "fn let mut impl pub use :: -> match crate mod Some Ok Vec usize i32 u32 u8 Self derive "
        "println unwrap !(",
        "php": "<?php $ function echo foreach array -> => namespace use as",
    }.items()
}
_TOKEN = re.compile(r"<\?php|\.h>|#?[A-Za-z_]\w*|::|:=|->|=>|[=!]==|<<|\):|!\(|\$")
_COMMENT_OR_STRING = re.compile(
    r'/\*.*?(?:\*/|\Z)|//[^\n]*|#(?![a-z\[])[^\n]*|""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z)'
    r'|"[^"\n]{0,400}"|\'(?<!\w\')[^\'\n]{0,400}\'',
    re.DOTALL,
)
_PROSE = re.compile(
    r"(?<![^ \n])(?:[Tt]he|to|that|[Yy]ou|I|I'm|an|[Ii]t|[Mm]y|be|are|can|[Hh]ow|[Ww]hat|This|[Hh]ere) "
    r"[A-Za-z]+[ ,.:][a-z \n]|[^\x00-\u036f]{6}|\n```"
)
_SENTENCE = re.compile(r"\s*(?:\w+: )?[A-Z][a-z]*,? [a-z]+ [\w$]+[ ,.]\s*[\w$]")
_CODE_LINE = re.compile(
    r"(?:[;{}(\[]|\w\(.{0,200}\)[:,]?)$|^[ \t]*(?:[\w$.\[\]]+ ?[-+:]?=|#[a-z]|return\b|import |def )"
    r"|^(?:\t| {2})",
    re.MULTILINE,
)
_LICENCE = re.compile(rb"(?i)copyright|licen[sc]e")
BLANKS = b" \t\r\n"


class Program(NamedTuple):
    language: str
    error_share: float  # of its non-blank lines, those with a token that the grammar cannot place
    density: float  # of its non-blank bytes, those outside comments and docstrings
    size: int  # non-blank bytes; a licence at the top counts neither here nor in the density
    code: str  # the text without comments and docstrings


class _Parse(NamedTuple):
    language: str
    error_share: float
    tree: "Tree | None"


def read_program(text: str, language: str) -> Program:
    """Measure a text that is known to be source code."""
    if len(source := text.encode()) > MAX_BYTES:
        return _measure(text, _Parse(language, 0, None))
    languages = syntax.with_larger(language)
    return _measure(text, _exact(source, languages) or _nearest(source, languages))


def find_program(text: str, label: str | None = None) -> Program | None:
    """Measure a text if it is a program and nothing else. `label` is the language to try first."""
    return _measure(text, parse) if (parse := _recognise(text, label)) else None


def find_language(text: str, label: str | None = None) -> str | None:
    """The language of `find_program`, without the cost of measuring."""
    return parse.language if (parse := _recognise(text, label)) else None


def _recognise(text: str, label: str | None) -> _Parse | None:
    bare = _COMMENT_OR_STRING.sub("", text[:HEAD])[: HEAD // 4]
    opening = text.lstrip()[:3]
    if _SENTENCE.match(bare) or opening == "```":  # JavaScript parses a fence
        return None
    lines = [line.rstrip() for line in bare.split("\n") if line.strip()][:40]
    code_lines = sum(bool(_CODE_LINE.search(line)) for line in lines) / max(len(lines), 1)
    has_prose = bool(_PROSE.search(bare))
    if not (code_lines > 0.3 * has_prose or label or opening == "<?p"):
        return None
    tokens = set(_TOKEN.findall(bare))
    scores = {language: len(tokens & hints) for language, hints in _HINTS.items()}
    source = text.encode()
    if syntax.PHP_TAG.search(source):  # PHP takes any text around its tags
        scores["php"] = 100 if opening.startswith(("<", "#!")) else -1
    ranked = sorted((language for language in scores if scores[language] > 0), key=lambda key: -scores[key])
    if "typescript" in ranked[:1]:
        ranked.insert(0, "javascript")
    ranked = list(dict.fromkeys([label, *ranked] if label and scores[label] >= 0 else ranked))
    is_snippet = not has_prose and code_lines >= 0.6 and len(text) < SNIPPET
    if is_snippet:
        ranked += [language for language in scores if not scores[language] and language != label]
    if not ranked:
        return None
    is_page = opening.startswith("<") and ranked[0] != "php"
    looks_like_code = (
        not (has_prose or is_page) and code_lines >= 0.6 and (bool(label) or scores[ranked[0]] >= 2)
    )
    if len(source) > MAX_BYTES:
        return _Parse(ranked[0], 0, None) if looks_like_code else None
    if parse := _exact(source, ranked if is_snippet else ranked[: 2 if has_prose else 3]):
        return parse
    if looks_like_code and not _PROSE.search(_COMMENT_OR_STRING.sub("", text)):
        return _nearest(source, ranked[:2])
    return None


def _exact(source: bytes, languages: Sequence[str]) -> _Parse | None:
    trees = ((language, syntax.parse_exactly(source, language)) for language in languages)
    return next((_Parse(language, 0, tree) for language, tree in trees if tree), None)


def _nearest(source: bytes, languages: Sequence[str]) -> _Parse:
    """The parse with the fewest errors."""
    lines = sum(bool(line.strip()) for line in source.split(b"\n"))
    parses = (
        _Parse(language, max(len({node.start_point[0] for node in syntax.errors(tree)}), 1) / lines, tree)
        for language in languages
        if (tree := syntax.parse(source, language))
    )
    return min(parses, key=lambda parse: parse.error_share, default=_Parse(languages[0], 1, None))


def _measure(text: str, parse: _Parse) -> Program:
    source, (language, error_share, tree) = text.encode(), parse
    if not tree:
        return Program(language, error_share, 1, len(source), text)
    notes = syntax.comments(tree) + (syntax.docstrings(tree) if language == "python" else [])
    pieces, position, header = [], 0, 0
    for start, end in sorted(node.byte_range for node in notes):
        pieces.append(source[position:start])
        if position == header and pieces[-1].strip() in (b"", b"<?php") and source[start] not in b"\"'r":
            header = end
        position = max(position, end)
    code = b"".join([*pieces, source[position:]])
    licence = header if _LICENCE.search(source, 0, header) else 0
    size = len(source[licence:].translate(None, BLANKS))
    density = min(len(code.translate(None, BLANKS)) / size, 1) if size else 1
    return Program(language, error_share, density, size, code.decode(errors="replace"))
