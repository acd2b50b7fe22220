"""Python's scopes, and its arguments passed by name."""

import builtins
import re
from typing import TYPE_CHECKING

from ..scopes import (
    BIND,
    CLASS,
    DONE,
    KEEP,
    PIN,
    SKIP,
    USE,
    Binding,
    Grammar,
    Scope,
    Walk,
    freeze,
    keep_given,
    parts,
    value_first,
)

if TYPE_CHECKING:
    from tree_sitter import Node

BUILTINS = {name.encode() for name in (*dir(builtins), "raw_input", "xrange", "unicode", "reduce", "long")}
QUOTED = re.compile(rb"""["'](\w+)["']""")
NOT_CALLED = re.compile(rb"(?<!class )\b\w++(?!\s*\()")
DYNAMIC = re.compile(rb"\b(?:getattr|globals|locals|vars|eval|exec|__dict__|__subclasses__|getmembers)\b")
OWN_CLASS = re.compile(rb"\b(?:cls\b|__class__|type\(\w+\)\()")
DEFINITION = re.compile(rb"lambda\b|(\w+\.)?(namedtuple|NamedTuple|TypeVar|NewType|TypedDict|Enum)\(")
# Other decorators may pass arguments by name, as web frameworks and test runners do.
PLAIN_DECORATOR = re.compile(
    rb"@(\w+\.)?(staticmethod|classmethod|property|setter|abstractmethod|lru_cache|cache|wraps|contextmanager)\b"
)


def _function(walk: Walk, node: "Node", scope: Scope, _: str) -> None:
    """A constructor is also filed under its class's name, and a lambda under none."""
    name, holder = walk.text(node.child_by_field_name("name")), node.parent
    functions = walk.notes.setdefault("functions", {})
    functions.setdefault(name, []).append(scope)
    if holder and holder.type == "decorated_definition":
        if not all(PLAIN_DECORATOR.match(walk.text(decorator)) for decorator in parts(holder)[:-1]):
            walk.notes.setdefault("called by name", []).append(scope)
    elif name in (b"__init__", b"__new__") and holder and (owner := holder.parent):
        functions.setdefault(walk.text(owner.child_by_field_name("name")), []).append(scope)
        if OWN_CLASS.search(walk.text(owner)) or (
            owner.parent and owner.parent.type == "decorated_definition"
        ):
            functions.setdefault(b"", []).append(scope)


def _call(walk: Walk, node: "Node", scope: Scope, _: str) -> None:
    callee, arguments = node.child_by_field_name("function"), node.child_by_field_name("arguments")
    if not (callee and arguments):
        return
    name, given = walk.text(callee), arguments.named_children
    if name in (b"eval", b"exec"):
        freeze(scope)
    elif name == b"globals" or name.endswith(b"timeit"):
        walk.top.frozen = True
    elif name in (b"locals", b"vars", b"dir") and not given:
        freeze(scope)  # it also lists the outer variables that this function uses
    for argument in given:
        if argument.type == "keyword_argument" and (key := argument.child_by_field_name("name")):
            place = walk.base + key.start_byte
            walk.notes.setdefault("keywords", []).append((walk.text(key), place, name, scope))
        elif argument.type == "dictionary_splat":
            walk.notes.setdefault("unpacked into", []).append(name.rpartition(b".")[2])


def _assignment(walk: Walk, node: "Node", scope: Scope, role: str) -> "dict[Node, str] | None":
    left, right = node.child_by_field_name("left"), node.child_by_field_name("right")
    if left and right and left.type == "identifier":
        if walk.text(left) == b"__all__":
            walk.kept_at_top.update(QUOTED.findall(walk.text(right)))
        if DEFINITION.match(walk.source, right.start_byte):
            return {left: KEEP}
        if scope is walk.top and not node.start_point[1]:
            walk.notes.setdefault("surely set", set()).add(walk.base + left.start_byte)
    return value_first(walk, node, scope, role)


def _outer_names(walk: Walk, node: "Node", scope: Scope, _: str) -> None:
    names = tuple(map(walk.text, parts(node)))
    if node.type == "nonlocal_statement":
        scope.borrowed += names
    else:
        scope.names.update({name: walk.top.names.setdefault(name, Binding()) for name in names})


def _comprehension(walk: Walk, node: "Node", scope: Scope, _: str) -> "dict[Node, str]":
    """Its first iterable is read outside it."""
    clause = next(child for child in node.named_children if child.type == "for_in_clause")
    left, *iterables = parts(clause)
    walk.visit(left, scope, BIND)
    for iterable in iterables:
        walk.visit(iterable, scope.parent or scope, USE)
    return {clause: DONE}


def _dotted_name(_: Walk, node: "Node", __: Scope, role: str) -> "dict[Node, str]":
    """In a pattern, a plain name captures and a dotted one is read. An import binds its first part."""
    first, *others = parts(node)
    return dict.fromkeys(others, SKIP) | {first: USE if others and role == BIND else role}


def _interpolation(_: Walk, node: "Node", __: Scope, ___: str) -> str:
    """f"{x=}" prints the name."""
    return PIN if any(child.type == "=" for child in node.children) else USE


def _wildcard(walk: Walk, *_: object) -> None:
    walk.top.frozen = True  # any of its variables may first hold what was imported


def _finish(walk: Walk) -> None:
    keep_given(walk)
    first = {one.name: one.start for one in reversed(walk.mentions) if one.name in BUILTINS}
    sure = () if any(b"del " in source for source in walk.sources) else walk.notes.get("surely set", ())
    # Until a module variable is set, its name reads a builtin. And `x = x` in a class reads the module's x.
    walk.kept_at_top.update(name for name, start in first.items() if start not in sure)
    walk.kept_at_top.update(
        one.name for one in walk.mentions
        if one.scope.kind == CLASS and not one.binding and one.name in one.scope.names
    )  # fmt: skip
    _by_name(walk)


def _by_name(walk: Walk) -> None:
    """Rename a keyword along with its parameter if the callee is certain, or else keep all that it may be."""
    notes, functions = walk.notes, walk.notes.get("functions", {})
    unpacked = [scope for name in notes.get("unpacked into", ()) for scope in functions.get(name, ())]
    for scope in (*unpacked, *notes.get("called by name", ())):
        for binding in scope.names.values():
            binding.kept |= binding in walk.parameters
    loose: dict[bytes, set[bytes]] = {}  # by the last part of the callee
    for key, place, callee, scope in notes.get("keywords", ()):
        target, own = walk.lookup(callee, scope, place), functions.get(callee, ())
        known = [one for one in own if target and _holder(one, functions).names.get(callee) is target]
        if target and target.declarations == len(known) == 1 and known[0].names.get(key) in walk.parameters:
            walk.link(key, place, known[0])
        elif target or callee not in BUILTINS or callee == b"dict":
            loose.setdefault(callee.rpartition(b".")[2], set()).add(key)
    source, keys = b"\n".join(walk.sources), set[bytes]().union(*loose.values())
    if "unpacked into" in notes or b"kwargs" in keys:
        keys.update(QUOTED.findall(source))
    if not keys:
        return
    # A function that is used as a value, or has no name of its own, may be behind any call.
    values = {b"", b"__call__", b"__init_subclass__", *NOT_CALLED.findall(source)}
    is_dynamic = DYNAMIC.search(source)
    for name, scopes in functions.items():
        reaching = keys if is_dynamic or name in values else loose.get(name, ())
        for scope in scopes:
            for key, binding in scope.names.items():
                binding.kept |= key in reaching and binding in walk.parameters


def _holder(function: Scope, functions: dict[bytes, list[Scope]]) -> Scope:
    """The scope with the name by which a function is called: for a constructor, its class's."""
    around = function.parent or function
    is_constructor = function in functions.get(b"__init__", ()) and b"__new__" not in functions
    return around.parent or around if is_constructor else around


COMPREHENSIONS = "list_comprehension set_comprehension dictionary_comprehension generator_expression"
PYTHON = Grammar(
    kept=r"(self|cls|_)$|__",
    ordered=False,
    function="function_definition lambda",
    block=COMPREHENSIONS,
    members="class_definition",
    bind="""assignment.left augmented_assignment.left for_statement.left for_in_clause.left as_pattern_target
        list_splat_pattern dictionary_splat_pattern case_pattern delete_statement except_clause.alias""",
    hoist="named_expression.name",
    parameter="parameters lambda_parameters",
    keep="""function_definition.name class_definition.name import_statement import_from_statement
        function_definition.type_parameters class_definition.type_parameters type_alias_statement.left""",
    use="""attribute subscript class_pattern.first default_parameter.value typed_default_parameter.value
        typed_parameter.type typed_default_parameter.type""",
    skip="""attribute.attribute keyword_argument.name keyword_pattern.first member_type.last
        aliased_import.name import_from_statement.module_name future_import_statement""",
    outer="""function_definition.name function_definition.return_type class_definition.name
        class_definition.superclasses default_parameter.value typed_default_parameter.value
        typed_parameter.type typed_default_parameter.type""",
    hooks={
        "function_definition lambda": _function,
        "call": _call,
        "assignment augmented_assignment": _assignment,
        "global_statement nonlocal_statement": _outer_names,
        COMPREHENSIONS: _comprehension,
        "dotted_name": _dotted_name,
        "interpolation": _interpolation,
        "wildcard_import": _wildcard,
    },
    finish=_finish,
)
