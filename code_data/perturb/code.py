"""A piece of code with its tree, and edits to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from re import Match, Pattern
from typing import TYPE_CHECKING

from ...common import syntax

if TYPE_CHECKING:
    from tree_sitter import Node, Tree

Edit = tuple[int, int, bytes]  # bytes start..end become these
MAX_BYTES = 4 << 20  # a tree takes about fifty times the memory of its source
MAX_DEPTH = 2000  # finding a node takes time in proportion to its depth


@dataclass(frozen=True)
class Code:
    source: bytes
    language: str
    tree: "Tree"

    def find(self, pattern: Pattern[bytes]) -> Iterator[tuple[Match[bytes], "Node"]]:
        """Each match, with the smallest node around it. This is several times faster than a query."""
        around = self.tree.root_node.descendant_for_byte_range
        for match in pattern.finditer(self.source):
            if node := around(*match.span()):
                yield match, node


def parse_code(text: str, language: str) -> Code | None:
    """None unless the text parses without an error, and is within the limits."""
    source = text.encode()
    if len(source) <= MAX_BYTES:
        for grammar in syntax.with_larger(language):
            if tree := syntax.parse_exactly(source, grammar):
                return None if _too_deep(tree) else Code(source, grammar, tree)
    return None


def _too_deep(tree: "Tree") -> bool:
    level = [tree.root_node]
    for room in range(MAX_DEPTH, 0, -1):
        level = [child for node in level if node.descendant_count > room for child in node.children]
        if not level:
            return False
    return True


def edited(source: bytes, edits: Iterable[Edit]) -> bytes:
    pieces, position = [], 0
    for start, end, new in sorted(edits):
        pieces += [source[position:start], new]
        position = max(position, end)
    return b"".join([*pieces, source[position:]])
