"""Templates such as `{{choices.0}}`, `{{type or subject}}` and `{{solution | boxed}}`. They run no code."""

import json
import re
from collections.abc import Callable
from typing import Any

from ...common.errors import UserError
from ...common.records import Record
from ...common.settings import suggest

SLOT = re.compile(r"\{\{(?!\{)([^{}]*)\}\}")
BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
BRACE, UNBRACED = re.compile(r"\\.|[{}]"), re.compile(r"[^\s${][^\s$]*")
JOINED = re.compile(r"(?:[\s$]|\\[()])*+(?:(?:,|and|or|\\text\{\s*(?:and|or)\s*\})(?:[\s$]|\\[()])*+)+")
PATH = re.compile(r"\w[\w -]*(\.[\w -]+)*")


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds. Boxes joined by "and", "or" or a comma are one answer, a list."""
    found: list[str] = []
    end = 0
    while opening := BOX.search(text, end):
        if not JOINED.fullmatch(text, end, opening.start()):
            found = []
        if not (box := _box(text, opening.end())):
            break
        content, end = box
        found.append(content)
    return ", ".join(dict.fromkeys(found)) if found else None


def _box(text: str, start: int) -> tuple[str, int] | None:
    if bare := UNBRACED.match(text, start):
        return bare[0], bare.end()
    depth = 0
    for brace in BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
    return None


def as_text(value: Any) -> str:
    """A list gives a line for each entry."""
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return "" if value is None else str(value)


FILTERS: dict[str, Callable[[str], str]] = {
    "strip": str.strip,
    "boxed": lambda text: last_boxed(text) or text,
    "after_hashes": lambda text: text.rpartition("####")[2].strip(),
    "no_calculator": lambda text: re.sub(r"<<[^<>]*>>", "", text),
    "quoted": repr,
}


def _parts(slot: str) -> tuple[list[str], list[str]]:
    paths, *filters = (part.strip() for part in slot.split("|"))
    return [path.strip() for path in paths.split(" or ")], filters


def check_template(template: str) -> str:
    if "{%" in template:
        raise ValueError("a template has no {% statements %}, only fields such as {{question}}")
    for slot in SLOT.findall(template):
        paths, filters = _parts(slot)
        if not all(map(PATH.fullmatch, paths)):
            raise ValueError(f"{{{{{slot}}}}} is not a field, such as {{{{question}}}} or {{{{choices.0}}}}")
        for name in filters:
            if name not in FILTERS:
                raise ValueError(f"unknown filter {name!r}; {suggest(name, FILTERS)}")
    return template


def render(template: str, record: Record) -> str:
    return SLOT.sub(lambda slot: as_text(_value(slot[1], record)), template)


def render_list(templates: list[str], record: Record) -> list[str]:
    """One entry for each template, or the entries of the list that a lone `{{field}}` holds."""
    if len(templates) > 1 or not (slot := SLOT.fullmatch(templates[0])):
        return [render(template, record) for template in templates]
    return [as_text(entry) for entry in as_list(_value(slot[1], record), slot[0], record)]


def as_list(value: Any, name: str, record: Record) -> list[Any]:
    """A list, or one stored as JSON text, as in a CSV file."""
    try:
        entries = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        entries = None
    if not isinstance(entries, list):
        raise UserError(f"{record.place}: {name} should be a list, in JSON if it is text, not {value!r:.60}")
    return entries


def field(record: Record, *paths: str) -> Any:
    """The first of these fields that holds a value. NaN is how pandas writes none."""
    found = []
    for path in paths:
        name, *inner = path.split(".")
        try:
            value = record.fields[record.key(name) or name]
            for key in inner:
                value = value[int(key) if isinstance(value, list) else key]
            found.append(value)
        except (LookupError, TypeError, ValueError):
            continue
    if not found:
        raise UserError(f"{record.place}: has no field {' or '.join(paths)}; it has {record.names()}")
    return next((value for value in found if value not in (None, "") and value == value), None)


def _value(slot: str, record: Record) -> Any:
    paths, filters = _parts(slot)
    value = field(record, *paths)
    for name in filters:
        value = FILTERS[name](as_text(value))
    return value
