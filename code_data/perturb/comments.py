"""Find, remove and swap comments. Python's docstrings count as comments; directives to tools do not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

from ...common.syntax import COMMENTS
from .code import Code, Edit, edited

if TYPE_CHECKING:
    from tree_sitter import Node

OPENERS = {
    "python": re.compile(rb"""#|"{3}|'{3}|(?:\n|\):)[ \t]*[rRuU]?["']|\A[rRuU]?["']"""),
    "php": re.compile(rb"#|/[/*]"),
}
SLASHES = re.compile(rb"/[/*]")
DIRECTIVE = re.compile(
    rb"#!|#[^\n]*?coding[:=][ \t]*(?:utf|latin|iso|cp\d|ascii|gb|euc|shift)"
    rb"|//(?:go:|export |line | ?\+build|/ *<(?:reference|amd))|(?://|/\*+) *@(?:ts-|jsx|flow)"
)
MARKS = re.compile(rb"""(//[/!]*|#+|/\*(?:\*(?!/)|!)?|[rRuU]?(?:"{3}|'{3}|"|'))""")
MARGIN = re.compile(rb"^[ \t]*(?://[/!]*|#+)[ \t]?", re.MULTILINE)
STARS = re.compile(rb"^[ \t]*\*+(?:[ \t]|$)", re.MULTILINE)
IN_MACRO = re.compile(rb"""(?:[^"'/]|/(?!/)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')*+(?=//)""", re.DOTALL)
CGO = re.compile(rb'\s*import "C"')
REST_OF_LINE = re.compile(rb"[ \t]*(\r?\n|\Z)")
# What would end a comment early, or mean something inside it, in at least one language.
UNSAFE = re.compile(rb"\*(?=/)|/(?=\*)|\?(?=>)|\\(?=u)|`(?=``)|~(?=~~)|@(?=ts-|jsx)|coding(?=[:=])")
BREAKS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")


@dataclass(frozen=True, slots=True)
class Comment:
    """One block comment or docstring, or a run of line comments."""

    start: int
    end: int
    mark: bytes  # what opens it
    indent: bytes | None  # None unless it begins its line
    is_body: bool = False  # a docstring that is all of a function or class

    @property
    def by_line(self) -> bool:
        return self.mark.startswith((b"//", b"#"))

    @property
    def close(self) -> bytes:
        return b"" if self.by_line else b"*/" if self.mark.startswith(b"/*") else self.mark.lstrip(b"rRuU")


def find_comments(code: Code) -> list[Comment]:
    source, found = code.source, list[Comment]()
    for start, end, is_body in _spans(code):
        if not (mark := MARKS.match(source, start, end)) or DIRECTIVE.match(source, start, end):
            continue
        margin = _margin(source, start)
        indent = source[margin:start] if not margin or source[margin - 1] in b"\r\n" else None
        comment, last = Comment(start, end, mark[0], indent, is_body), found[-1] if found else None
        follows = last and (last.mark, last.indent) == (mark[0], indent) and comment.by_line
        if follows and indent is not None and source[found[-1].end : margin] in (b"\n", b"\r\n"):
            comment = Comment(found.pop().start, end, mark[0], indent)
        found.append(comment)
    return [one for one in found if not (code.language == "go" and CGO.match(source, one.end))]


def _margin(source: bytes, position: int) -> int:
    """Where the blanks before a position begin."""
    while position and source[position - 1] in b" \t":
        position -= 1
    return position


def _spans(code: Code) -> Iterator[tuple[int, int, bool]]:
    source, reached = code.source, 0
    around = code.tree.root_node.descendant_for_byte_range
    search = OPENERS.get(code.language, SLASHES).search
    while match := search(source, reached):
        reached = match.end()
        if not (node := around(reached - 1, reached)):
            continue
        if node.type in ("//", "///", "/*"):  # some comments have parts
            node = node.parent or node
        if node.type in COMMENTS:
            start, reached = node.byte_range
            yield start, start + len(source[start:reached].rstrip(b"\r\n")), False
        elif node.type == "preproc_arg":  # a macro's text takes in the comment after it
            reached = node.end_byte
            if before := IN_MACRO.match(source, node.start_byte, reached):
                yield before.end(), before.end() + len(source[before.end() : reached].rstrip(b"\r\n")), False
        elif node.type == "string_start" and (string := node.parent):
            reached = string.end_byte
            statement = string.parent
            if statement and _is_string(statement) and MARKS.match(source, string.start_byte):
                following = statement.next_sibling
                if not (following and following.type == ";"):
                    yield string.start_byte, reached, _ends_a_block_of_strings(statement)


def _is_string(statement: "Node") -> bool:
    kinds = [part.type for part in statement.children]
    return statement.type == "expression_statement" and kinds == ["string"]


def _ends_a_block_of_strings(statement: "Node") -> bool:
    following, block = statement.next_sibling, statement.parent
    while following and following.is_extra:
        following = following.next_sibling
    if following or not block or block.type != "block":
        return False
    return all(part.is_extra or _is_string(part) for part in block.named_children)


def remove_comments(code: Code) -> bytes:
    source, edits = code.source, list[Edit]()
    for comment in find_comments(code):
        start, end = comment.start, comment.end
        rest, margin = REST_OF_LINE.match(source, end), _margin(source, start)
        if comment.is_body:
            edits.append((start, end, b"pass"))
        elif rest:
            whole_line = comment.indent is not None and not source.endswith((b"\\\n", b"\\\r\n"), 0, margin)
            edits.append((margin, rest.end() if whole_line else rest.start(1), b""))
        elif b"\n" in source[start:end] and code.language in ("javascript", "typescript", "go"):
            edits.append((start, end, b"" if comment.indent is not None else b"\n"))  # it may end a statement
        else:
            joins = margin == start and comment.indent is None and not source[end : end + 1].isspace()
            spare_blank = source[end] == 32 and (margin < start or comment.indent is not None)
            edits.append((start, end + spare_blank, b" " * joins))
    return edited(source, edits)


def wording(source: bytes, comment: Comment) -> bytes:
    """What a comment says, without its marks and margins."""
    text = source[comment.start : comment.end]
    if comment.by_line:
        text = MARGIN.sub(b"", text)
    else:
        text = text[len(comment.mark) : len(text) - len(comment.close)]
        text = STARS.sub(b"", text) if comment.close == b"*/" else text
    return b"\n".join(line.strip() for line in text.splitlines()).strip()


def reworded(source: bytes, comment: Comment, text: bytes) -> Edit:
    """Other words inside a comment's own marks, since a doc comment is legal only in some places."""
    mark, close = comment.mark, comment.close
    lines = [line.rstrip(b"\\ ") for line in UNSAFE.sub(rb"\g<0> ", BREAKS.sub(b" ", text)).split(b"\n")]
    old = source[comment.start : comment.end]
    in_macro = source.endswith((b"\\\n", b"\\\r\n"), 0, comment.start - len(comment.indent or b""))
    if comment.indent is None or len(close) == 1 or (b"\n" not in old and close == b"*/") or in_macro:
        lines = [b" ".join(filter(None, lines))]
    line_end = b"\r\n" if b"\r\n" in source[comment.start : comment.end + 2] else b"\n"
    newline = line_end + (comment.indent or b"")
    if comment.by_line:
        new = newline.join((mark + b" " + line).rstrip() for line in lines)
    elif close != b"*/":
        quote, other = (b'"', b"'") if close[0] == 34 else (b"'", b'"')
        body = newline.join(lines).replace(b"\\", b"\\\\").replace(quote, other)
        new = mark + body + (newline if len(lines) > 1 else b"") + close
    elif b"\n" in old:
        new = newline.join([mark, *((b" * " + line).rstrip() for line in lines), b" */"])
    else:
        new = b" ".join([mark, *lines, close])
    return comment.start, comment.end, new


def swap_comments(samples: Sequence[Sequence[tuple[bytes, list[Comment]]]], rng: Random) -> list[list[bytes]]:
    """Deal the comments of these samples' pieces out again, each once. Where it can be done, no place keeps
    its words and, if there are several samples, none gets words of its own sample."""
    places = [
        (owner, number, comment, text)
        for owner, pieces in enumerate(samples)
        for number, (source, comments) in enumerate(pieces)
        for comment in comments
        if (text := wording(source, comment))
    ]
    several = len({place[0] for place in places}) > 1

    def misfit(place: int, giver: int) -> int:
        return 2 * (places[place][3] == places[giver][3]) + (several and places[place][0] == places[giver][0])

    givers = rng.sample(range(len(places)), len(places))
    for place in range(len(places)):
        for _ in range(32):
            if not (now := misfit(place, givers[place])):
                break
            other = rng.randrange(len(places))
            swapped = misfit(place, givers[other]) + misfit(other, givers[place])
            if swapped < now + misfit(other, givers[other]):
                givers[place], givers[other] = givers[other], givers[place]
    edits: list[list[list[Edit]]] = [[[] for _ in pieces] for pieces in samples]
    for (owner, number, comment, text), giver in zip(places, givers, strict=True):
        if places[giver][3] != text:
            edits[owner][number].append(reworded(samples[owner][number][0], comment, places[giver][3]))
    return [
        [edited(source, own) for (source, _), own in zip(pieces, each, strict=True)]
        for pieces, each in zip(samples, edits, strict=True)
    ]
