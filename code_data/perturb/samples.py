"""Where the code is in a record: all of its text, the fenced blocks, or a response that is bare code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import UserError
from ...common.programs import find_language
from ...common.records import Record
from ...common.syntax import language_named, language_of_path
from ..conversations import is_conversation, to_messages, with_responses
from .code import parse_code

FENCE = re.compile(r"^([ \t]*)(`{3,}|~{3,})[ \t]*([^\s`]*)[^\n`]*(?:\n|\Z)", re.MULTILINE)
TAG = re.compile(r"[\w+#-]+")
# HTML parses as JSX, and some shell scripts and queries as Python or C.
OTHER_LANGUAGE = re.compile(r"\s*(<[!a-z](?!.*<\?(php|=))|#!\S*[/ ](env )?\w*sh\b|SELECT\s)", re.DOTALL)
FILLED_LINE = re.compile(r"(?m)^([ \t]*)(?=[^ \t\r\n])")


@dataclass(frozen=True)
class Snippet:
    code: str
    language: str
    span: tuple[int, int]  # of the code in its text
    outer: tuple[int, int]  # with its fences
    indent: str = ""  # that the code shares with its fence, as in a list; `code` is without it
    fence: str = ""


@dataclass(frozen=True)
class Rewrite:
    """New code for a snippet. With a `tag` it gets a new fence, or with an empty one, none."""

    code: str
    tag: str | None = None


def fenced(text: str) -> Iterator[Snippet]:
    """Markdown's fenced blocks, each with its tag as its `language`. The last may be left open."""
    fences = FENCE.finditer(text)
    for opening in fences:
        indent, mark, tag = opening.groups()
        closing = next((end for end in fences if end[2].startswith(mark) and not end[3]), None)
        span = opening.end(), closing.start() if closing else len(text)
        code = text[slice(*span)]
        if indent:
            margins = FILLED_LINE.findall(code)
            while not all(margin.startswith(indent) for margin in margins):
                indent = indent[:-1]
            code = re.sub(rf"(?m)^{indent}(?=[ \t]*[^ \t\r\n])", "", code)
        yield Snippet(
            code, tag, span, (opening.start(), closing.end() if closing else len(text)), indent, mark
        )


def find_snippets(
    text: str, label: str | None, is_program: bool = False, tagged_only: bool = False
) -> list[Snippet]:
    """The code of the ten languages in a text: all of it, if it `is_program` and is not Markdown."""
    blocks = list(fenced(text)) if "```" in text or "~~~" in text else []

    def guess(code: str) -> str | None:
        return None if tagged_only or OTHER_LANGUAGE.match(code) else find_language(code, label)

    language = label if is_program else guess(text)
    if language and (not blocks or _hides_fences(text, language, blocks)):
        return [whole(text, language)]
    snippets = []
    for block in blocks:
        own = language_named(tag[0]) if (tag := TAG.search(block.language)) else guess(block.code)
        if own and block.code.strip():
            snippets.append(replace(block, language=own))
    return snippets or ([whole(text, label)] if label and is_program else [])


def _hides_fences(text: str, language: str, blocks: list[Snippet]) -> bool:
    """Whether the text is a program with fences in its comments or strings.

    JavaScript reads any fence as templates, and PHP takes any text around its tags.
    """
    before = text[: text.index(blocks[0].fence, blocks[0].outer[0])].encode()
    if not (code := parse_code(text, language)):
        return bool(before.count(b'"""') % 2) or before.rfind(b"/*") > before.rfind(b"*/")
    start = len(before)
    node = code.tree.root_node.descendant_for_byte_range(start, start + 3)
    return bool(node and re.search("comment|string_|doc_", node.type))


def whole(text: str, language: str) -> Snippet:
    return Snippet(text, language, (0, len(text)), (0, len(text)))


def rewritten(text: str, snippets: Sequence[Snippet], rewrites: Sequence[Rewrite | None]) -> str:
    pieces, position = [], 0
    for snippet, rewrite in zip(snippets, rewrites, strict=True):
        if rewrite is None or rewrite.code == snippet.code:
            continue
        new, (start, end) = rewrite.code, snippet.span
        if snippet.fence:
            new += "\n" * bool(new and not new.endswith("\n"))
            if rewrite.tag is not None:
                start, end = snippet.outer
                new = f"{snippet.fence}{rewrite.tag}\n{new}{snippet.fence}\n" if rewrite.tag else new
                new = new if text.endswith("\n", 0, end) else new.rstrip("\n")
            new = FILLED_LINE.sub(snippet.indent + r"\1", new) if snippet.indent else new
        pieces += [text[position:start], new]
        position = end
    return "".join([*pieces, text[position:]])


class Sample:
    """A record, with the texts in it that may change, and their code."""

    def __init__(self, record: Record, language: str | None = None) -> None:
        """`language` stands in for the record's own label."""
        self.fields = fields = record.fields
        given = fields.get(record.key("language", "lang") or "")
        label = language or (language_named(given) if isinstance(given, str) else None)
        if is_conversation(fields):
            try:
                messages = to_messages(fields)
            except ValueError as error:
                raise UserError(f"{record.place}: {error}") from None
            self.key = None
            self.texts = [turn["content"] for turn in messages if turn["role"] == "assistant"]
            self.prompts = [turn["content"] for turn in messages if turn["role"] != "assistant"]
            self.snippets = [find_snippets(text, label) for text in self.texts]
            return
        self.key = record.key("text", "content", "code")
        if self.key is None:
            raise UserError(
                f"{record.place}: expected `text`, `messages`, `conversations`, or `instruction` with "
                f"`output` or `response`, not {record.names()}"
            )
        text, path = record.text(self.key), fields.get(record.key("path") or "")
        self.texts, self.prompts = [text], []
        if own := isinstance(path, str) and language_of_path(path):
            self.snippets = [[whole(text, label or own)]]
            return
        # `ruby` rules out the ten languages, but `en` may come with tagged fences.
        self.snippets = [find_snippets(text, label, bool(label), tagged_only=bool(given) and not label)]

    @property
    def code(self) -> list[Snippet]:
        return [snippet for snippets in self.snippets for snippet in snippets]

    def texts_with(self, rewrites: Sequence[Rewrite | None]) -> list[str]:
        """`rewrites` has an entry for each of `code`."""
        new = iter(rewrites)
        return [
            rewritten(text, snippets, [next(new) for _ in snippets])
            for text, snippets in zip(self.texts, self.snippets, strict=True)
        ]

    def fields_with(self, texts: list[str]) -> dict[str, Any]:
        if texts == self.texts:
            return self.fields
        return {**self.fields, self.key: texts[0]} if self.key else with_responses(self.fields, texts)
