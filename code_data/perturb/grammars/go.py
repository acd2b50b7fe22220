"""Go's scopes, and the keys of its literals, which are fields in a struct and variables in a map."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from ..scopes import DONE, LATE, PIN, SKIP, USE, Grammar, Scope, Walk, parts

if TYPE_CHECKING:
    from tree_sitter import Node

STRUCT = re.compile(rb"\b(\w+)(?:\[[^\]\n]*\])? +struct\b")
KEYED_BY_VALUE = ("map_type", "slice_type", "array_type", "implicit_length_array_type")


def _assignment(_: Walk, node: "Node", *__: object) -> "dict[Node, str] | None":
    left = node.child_by_field_name("left")
    return {left: LATE} if left and any(child.type == ":=" for child in node.children) else None


def _literal(walk: Walk, node: "Node", scope: Scope, _: str) -> "dict[Node, str]":
    """Walk the literals inside this one too, whose types are left out."""
    outermost = parts(node)[-1]
    waiting = [(outermost, node.child_by_field_name("type"))]
    while waiting:
        literal, kind = waiting.pop()
        while kind and kind.type in ("pointer_type", "generic_type", "parenthesized_type"):
            kind = parts(kind)[0]
        is_struct = kind and (kind.type == "struct_type" or walk.text(kind) in _structs(walk.source))
        key_role = SKIP if is_struct else USE if kind and kind.type in KEYED_BY_VALUE else PIN
        inner = kind and (kind.child_by_field_name("element") or kind.child_by_field_name("value"))
        for element in parts(literal):
            *keys, value = [
                parts(part)[0] for part in (parts(element) if element.type == "keyed_element" else [element])
            ]
            for part in (*keys, value):
                if part.type == "literal_value":
                    own = inner if part is value else kind and kind.child_by_field_name("key")
                    waiting.append((part, own))
                else:
                    is_named_key = part is not value and part.type == "identifier"
                    walk.visit(part, scope, key_role if is_named_key else USE)
    return {outermost: DONE}


@lru_cache(1)
def _structs(source: bytes) -> set[bytes]:
    return set(STRUCT.findall(source))


def _finish(walk: Walk) -> None:
    for name, binding in walk.top.names.items():
        binding.start = 0  # a package's variables are visible throughout it
        binding.kept |= name.decode()[0].isupper()  # exported


FUNCTIONS = ("function_declaration", "method_declaration", "func_literal", "function_type", "method_elem")
GO = Grammar(
    mentions="type_identifier package_identifier",  # `table[i](x)` parses as a generic type
    function=" ".join(FUNCTIONS),
    block="""block if_statement for_statement expression_switch_statement type_switch_statement
        expression_case type_case default_case communication_case""",
    late="""short_var_declaration.left var_spec.name const_spec.name type_switch_statement.alias
        method_declaration.receiver """
    + " ".join(f"{kind}.parameters {kind}.result" for kind in FUNCTIONS),
    keep="""function_declaration.name type_spec.name type_alias.name import_spec
        type_parameter_declaration.name""",
    use="parameter_declaration.type variadic_parameter_declaration.type array_type",
    skip="package_clause qualified_type.name",
    outer="function_declaration.name",
    hooks={"range_clause receive_statement": _assignment, "composite_literal": _literal},
    finish=_finish,
)
