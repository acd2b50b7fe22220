"""The ten programming languages: their names, their tree-sitter parsers, and comments in their trees."""

import importlib
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from .errors import require

if TYPE_CHECKING:
    from tree_sitter import Language, Node, Query, Tree

SUFFIXES = {
    "python": ("py", "pyi", "pyw"),
    "javascript": ("js", "mjs", "cjs", "jsx"),
    "typescript": ("ts", "mts", "cts", "tsx"),
    "java": ("java",),
    "c": ("c", "h"),
    "cpp": ("cpp", "cc", "cxx", "c++", "hpp", "hh", "hxx", "h++", "tcc", "ipp", "inl", "cu", "cuh"),
    "csharp": ("cs",),
    "go": ("go",),
    "rust": ("rs",),
    "php": ("php",),
}
LANGUAGES = tuple(SUFFIXES)
_BY_SUFFIX = {suffix: language for language, suffixes in SUFFIXES.items() for suffix in suffixes}
_ALIASES = {"c#": "csharp", "c-sharp": "csharp", "c_sharp": "csharp", "golang": "go", "python3": "python"}
COMMENTS = ("comment", "line_comment", "block_comment", "html_comment", "documentation_comment")  # node types
PHP_TAG = re.compile(rb"<\?(?:php|=|\s)", re.IGNORECASE)
_INDENT = re.compile(rb"[\r\n][ \t\f]+")
MAX_INDENTS = 300  # tree-sitter-python overruns a buffer, and crashes, from about 380 levels
MAX_UNCLOSED = 5000  # brackets; with these and with long chains of a<a<a, time grows as the square
_NESTED_GENERICS = re.compile(rb"<(?:\w{1,64}<){64}")
CHUNK = 1 << 14


def language_named(name: str) -> str | None:
    """One of LANGUAGES, from a label or a fence's tag such as `C++`, `c#` or `py`."""
    name = name.strip().lower()
    return name if name in SUFFIXES else _ALIASES.get(name) or _BY_SUFFIX.get(name)


def language_of_path(path: str) -> str | None:
    return _BY_SUFFIX.get(PurePosixPath(path).suffix[1:].lower())


def with_larger(language: str) -> tuple[str, ...]:
    """The languages to try: headers, and JavaScript with type annotations, bear the smaller one's name."""
    return {"c": ("c", "cpp"), "javascript": ("javascript", "typescript")}.get(language, (language,))


def require_parsers(extra: str = "parsers", *others: str) -> None:
    require(extra, *others, "tree_sitter", *map(_module, LANGUAGES))


def parse(source: bytes, language: str) -> "Tree | None":
    """The tree of UTF-8 source, with ERROR nodes where it is wrong. None if it is nested too deep."""
    from tree_sitter import Parser

    if _too_deep(source, language):
        return None
    grammars = _grammars(source, language)
    exact = parse_exactly(source, language) if len(grammars) > 1 else None
    return exact or Parser(grammars[0]).parse(source)


@lru_cache(1)  # a text is parsed to tell its language, and then to change it
def parse_exactly(source: bytes, language: str) -> "Tree | None":
    """The tree, or None if there is any error. It stops at the first, so a wrong language costs little."""
    from tree_sitter import Parser

    if _too_deep(source, language):
        return None
    for grammar in _grammars(source, language):
        try:
            tree = Parser(grammar).parse(
                lambda offset, _: source[offset : offset + CHUNK], progress_callback=lambda _, error: error
            )
        except ValueError:  # stopped by the callback
            continue
        except SystemError as error:  # Ctrl-C came during the callback that reads
            raise error.__cause__ or error from None
        if not tree.root_node.has_error:
            return tree
    return None


def comments(tree: "Tree") -> "list[Node]":
    """The comment nodes, in order. Python's docstrings are not among them."""
    known = " ".join(f"({kind})" for kind in COMMENTS if tree.language.id_for_node_kind(kind, True))
    return captures(tree, f"[{known}] @comment")


def docstrings(tree: "Tree") -> "list[Node]":
    """In a Python tree, the strings that stand alone as statements, in order."""
    found = captures(tree, "(expression_statement . (string) @string .)")
    return [node for node in found if all(child.type != "interpolation" for child in node.children)]


def captures(tree: "Tree", query: str) -> "list[Node]":
    """The nodes that a tree-sitter query captures, in order. Each query is compiled once."""
    from tree_sitter import QueryCursor

    found = QueryCursor(_query(tree.language, query)).captures(tree.root_node)
    return sorted((node for nodes in found.values() for node in nodes), key=lambda node: node.start_byte)


def errors(tree: "Tree") -> "Iterator[Node]":
    """The tokens that fit nowhere, and those that the parser had to invent."""
    stack = [tree.root_node]
    while stack:
        node = stack.pop()
        if node.is_missing or (node.is_error and not node.child_count):
            yield node
        for child in node.children:
            if child.has_error or child.is_error:
                stack.append(child)
            elif node.is_error and not child.child_count and not child.is_extra:
                yield child


def _too_deep(source: bytes, language: str) -> bool:
    unclosed = sum(map(source.count, b"([{")) - sum(map(source.count, b")]}"))
    if unclosed > MAX_UNCLOSED or _NESTED_GENERICS.search(source):
        return True
    return language == "python" and len(set(map(len, _INDENT.findall(source)))) > MAX_INDENTS


def _module(language: str) -> str:
    return f"tree_sitter_{language.replace('csharp', 'c_sharp')}"


def _grammars(source: bytes, language: str) -> "list[Language]":
    if language == "php":  # the full grammar takes whatever has no opening tag for a page's text
        return [_grammar("php", "language_php" if PHP_TAG.search(source) else "language_php_only")]
    if language == "typescript":
        tsx = ["language_tsx"] if b"/>" in source or b"</" in source else []
        return [_grammar(language, name) for name in ("language_typescript", *tsx)]
    return [_grammar(language, "language")]


@cache
def _grammar(language: str, function: str) -> "Language":
    from tree_sitter import Language

    return Language(getattr(importlib.import_module(_module(language)), function)())


@cache
def _query(grammar: "Language", text: str) -> "Query":
    from tree_sitter import Query

    return Query(grammar, text)
