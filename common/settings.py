"""Typed settings, read from YAML and then from `key=value` overrides."""

import difflib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from .errors import UserError
from .files import expand_home

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000
SHORTHAND = ""  # the key under which `model: tiny` waits once `model.experts=32` makes it a mapping
HINTS = {
    r"'\t'": "; indent with spaces, not tabs",
    "'`'": "; remove the Markdown fence",
    "escape": "; put text with backslashes in single quotes",
}
ODD_SPACE = re.compile(rb"(?m)^ *(?:(?:[\w-]+:|-) *)?\xc2\xa0")  # YAML takes a no-break space for a letter


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


class Settings(pydantic.BaseModel):
    """The base of all settings. A validator raises ValueError, and `load_settings` adds the place."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    shorthand: ClassVar[str | None] = None  # the setting that a bare value stands for

    @classmethod
    def expand(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Override to fill in values before they are checked, as a preset does."""
        return values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_mapping(cls, values: Any) -> Any:
        if cls.shorthand and isinstance(values, str | Path):
            values = {SHORTHAND: values}
        if not isinstance(values, dict):
            return {} if values is None else values
        if cls.shorthand and SHORTHAND in values:
            values = dict(values)
            values.setdefault(cls.shorthand, values.pop(SHORTHAND))
        # A key with nothing after it is a key left out, but a misspelt one is still refused.
        fields = cls.model_fields
        return cls.expand(
            {key: value for key, value in values.items() if value is not None or key not in fields}
        )


def _count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    number = r"(?:\d{1,3}(?:,\d{3})+|\d[\d_]*)(?:\.\d+)?(?:e\+?\d\d?)?"
    match = re.fullmatch(rf"({number}) ?([kmbt]?)", value.strip().lower())
    count = match and Decimal(match[1].replace(",", "")) * 1000 ** ["", "k", "m", "b", "t"].index(match[2])
    if count is None or count != int(count):
        raise ValueError(f"{value!r} is not a count, such as 5000, 2M or 1.5B")
    return int(count)


def _name(name: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.+-]{0,63}", name):
        raise ValueError(
            f"{name!r} names a folder, so use up to 64 letters, digits and _ . + -, "
            "and begin with a letter or digit"
        )
    return name


def settings_folder(info: ValidationInfo) -> Path:
    """The folder of the file being read, from which its relative paths start."""
    return (info.context or {}).get("folder", Path.cwd())


Count = Annotated[int, BeforeValidator(_count), Field(gt=0, lt=2**62)]
Name = Annotated[str, AfterValidator(_name)]
LocalPath = Annotated[
    Path, AfterValidator(lambda path, info: (settings_folder(info) / expand_home(path)).resolve())
]
S = TypeVar("S", bound=Settings)


def load_settings(kind: type[S], path: Path, overrides: Sequence[str] = ()) -> S:
    """Read and check a YAML file. Every fault is reported at once, with its line."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: is over 1 MiB, so it is not a settings file")
    if odd := ODD_SPACE.search(content):
        line = len(content[: odd.end()].splitlines())
        raise UserError(f"{path}:{line}: has a no-break space, as copied text often does; type a plain one")
    lines: dict[tuple[str, ...], int] = {}
    values = _parse(content, str(path), lines)
    if not isinstance(values, dict):
        raise UserError(f"{path}: {'is empty; ' * (values is None)}expected lines of `key: value`")
    places = {keys: f"{path}:{line}" for keys, line in lines.items()}
    for override in overrides:
        keys = _override(values, override)
        places = {at: place for at, place in places.items() if at[: len(keys)] != keys}
        places[keys] = f"argument {override}"
    try:
        return kind.model_validate(values, context={"folder": path.resolve().parent})
    except pydantic.ValidationError as error:
        faults = (_describe(fault, places, str(path), kind) for fault in error.errors())
        raise UserError("\n".join(faults)) from None


def from_options(kind: type[S], values: dict[str, Any], **typed_as: str) -> S:
    """Check settings that were typed as options. A fault names its option, such as --max-tokens."""
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        faults = (
            "".join(f"--{typed_as.get(str(name), name)}: ".replace("_", "-") for name in fault["loc"][:1])
            + _cause(fault, kind)
            for fault in error.errors()
        )
        raise UserError("\n".join(faults)) from None


def _parse(content: bytes | str, source: str, lines: dict[tuple[str, ...], int]) -> Any:
    """YAML with its scalars left as text, for each setting's type to read.

    YAML's own guesses would make `1e-3` a string and a domain called `no` false.
    """
    budget = iter(range(MAX_VALUES))

    def plain(node: yaml.Node, keys: tuple[str, ...]) -> Any:
        if len(keys) > MAX_DEPTH or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            if "\0" in node.value:
                raise UserError(f"{source}:{node.start_mark.line + 1}: no setting can hold \\0")
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*keys, str(index))) for index, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag.endswith(":merge") and isinstance(value, yaml.MappingNode):
                merged |= plain(value, keys)
            elif not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{source}:{line}: a key must be a plain name")
            elif key.value in own:
                raise UserError(f"{source}:{line}: {key.value!r} is given twice")
            else:
                lines[(*keys, key.value)] = line
                own[key.value] = plain(value, (*keys, key.value))
        return merged | own

    try:
        root = yaml.compose(content, yaml.SafeLoader)
        return root and plain(root, ())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = next((hint for sign, hint in HINTS.items() if sign in str(error.problem)), "")
        raise UserError(f"{source}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{source}: save it as UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"{source}: has over {MAX_DEPTH} levels or {MAX_VALUES:,} values") from None


def _override(values: dict[str, Any], override: str) -> tuple[str, ...]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise UserError(f"argument {override}: expected key=value, such as train.tokens=10M")
    *parents, last = keys = tuple(dotted.split("."))
    for parent in parents:
        child = values.get(parent) or {}
        if isinstance(child, str):
            child = {SHORTHAND: child}
        if not isinstance(child, dict):
            raise UserError(f"argument {override}: {parent} is a list, so give all of it")
        values[parent] = child
        values = child
    values[last] = _parse(text, f"argument {override}", {})
    return keys


def _describe(fault: Any, places: dict[tuple[str, ...], str], file: str, kind: type[Settings]) -> str:
    keys = tuple(str(key) for key in fault["loc"] if key != "[key]")
    place = next((places[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in places), file)
    return ": ".join(filter(None, (place, ".".join(keys), _cause(fault, kind))))


def _cause(fault: Any, kind: type[Settings]) -> str:
    if fault["type"] == "extra_forbidden":
        schema, (*within, key) = kind.model_json_schema(), fault["loc"]
        return f"unknown setting; {suggest(str(key), _keys_at(schema, schema, within))}"
    if fault["type"] == "missing":
        return "is required"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if fault["type"] in ("model_type", "dict_type"):
        return f"expected {{key: value, ...}}, not {fault['input']!r:.80}"
    if fault["type"] in ("list_type", "tuple_type"):
        return f"expected a list, such as [a, b], not {fault['input']!r:.80}"
    return f"{fault['msg'].replace('Input should', 'should')}, not {fault['input']!r:.80}"


def _keys_at(root: dict[str, Any], schema: Any, path: Sequence[str | int]) -> list[str]:
    """The settings that a JSON schema allows at a place."""
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        return _keys_at(root, root["$defs"][schema["$ref"].rpartition("/")[2]], path)
    if "anyOf" in schema:
        return [key for option in schema["anyOf"] for key in _keys_at(root, option, path)]
    named = schema.get("properties", {})
    if not path:
        return list(named)
    child = named.get(path[0]) or schema.get("items") or schema.get("additionalProperties")
    return _keys_at(root, child, path[1:])
