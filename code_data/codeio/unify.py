"""Raw Python files, and the request that turns one into the unified form."""

import os
import re
import textwrap
import tokenize
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...common.files import digest
from ...common.records import Record, read_records
from ...common.syntax import language_of_path
from .functions import MAX_CODE, Dropped, read_function

REQUEST = """\
Turn the Python file below into a reasoning exercise. Reply with these four sections, under these headings.

## Reference code
One ```python block that runs by itself. Keep the file's core logic, and leave out printing, plotting, \
input() and files. End with a function `main_solution` that takes one or more named arguments and returns \
the result. Its arguments and result are JSON values: convert sets, objects and arrays inside it. It must \
not use randomness or the clock.

## Input generator
One ```python block, with its own imports, that defines `input_generator()`. Each call returns a new, \
random and valid dict of keyword arguments for `main_solution`. Avoid trivial inputs, but keep inputs and \
results small: under 20 items in a list or dict, and under 100 characters in a string.

## Input and output
The name, type, meaning and exact format of each argument and of the result.

## Question
A short question in plain words that `main_solution` answers. Name the arguments but give them no values, \
and do not ask for code.

If the file has no logic to reason about, reply with the one word UNSUITABLE.

The file:

```python
{code}
```"""
SECTIONS = {
    "refcode": "reference code",
    "input_generator": "input generator",
    "io_requirements": "inputs? ?(?:and|/|&) ?outputs?",
    "problem_description": "question",
}
TITLES = "|".join(f"(?P<{name}>{title})" for name, title in SECTIONS.items())
# A marked heading may go on, as in "**Question:** How many ...". A plain one stands alone.
HEADING = re.compile(
    rf"[\d. ]*+([#*])?[#*\d. ]*+(?:{TITLES})(?: \(.*?\)| description)?(?(1)\**(?::[* ]*(?P<rest>.*))?|:?)\s*",
    re.IGNORECASE,
)
BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)\n *```", re.DOTALL | re.MULTILINE)


def read_sources(files: list[Path], drops: Counter[str]) -> Iterator[dict[str, Any]]:
    """Each function in the unified form, and each raw file as {"raw": code}, with its `origin`."""
    seen = set()
    top = os.path.commonpath([file.absolute().parent for file in files])
    for record in _records(files, drops):
        origin = {"origin": os.path.relpath(record.place, top)}
        if record.key("refcode"):
            function = read_function(record)
            if function["ios"] is None and not function["input_generator"]:
                raise UserError(f"{record.place}: needs `input_generator` or `ios`, to have inputs")
            yield function | origin
            continue
        if not (key := record.key("content", "text", "code")):
            raise UserError(f"{record.place}: needs `content`, `text` or `refcode`, and has {record.names()}")
        code = record.text(key).strip()
        label = record.fields.get(record.key("language", "lang") or "")
        language = label or language_of_path(str(record.fields.get("path"))) or "python"
        if not str(language).strip().lower().startswith("py"):
            drops["not Python"] += 1
        elif not 0 < len(code) <= MAX_CODE:
            drops["too long" if code else "empty file"] += 1
        elif (name := digest(code)) in seen:
            drops["duplicate"] += 1
        else:
            seen.add(name)
            yield {"raw": code} | origin


def _records(files: list[Path], drops: Counter[str]) -> Iterator[Record]:
    # Among .py files, any other is a project's data or settings, and must not be sent to a server.
    is_project = any(file.suffix.lower() == ".py" for file in files)
    for file in files:
        if not is_project:
            yield from read_records(file)
        elif file.suffix.lower() != ".py":
            drops["not Python"] += 1
        else:
            try:
                with tokenize.open(file) as text:
                    code = text.read(2 * MAX_CODE)
            except (SyntaxError, UnicodeDecodeError):
                drops["unknown encoding"] += 1
            else:
                yield Record({"text": code}, str(file))


def parse_unified(reply: str) -> dict[str, Any]:
    """The function in a reply to REQUEST."""
    reply = re.sub(r"\A\s*`{3,}(?:markdown|md)\s(.*)\n`{3,}\s*\Z", r"\1", reply, flags=re.DOTALL)
    if re.match(r"\W*UNSUITABLE", reply):
        raise Dropped("unsuitable")
    sections: dict[str, list[str]] = {}
    lines: list[str] = []
    in_code = False
    for line in reply.replace("\r\n", "\n").split("\n"):
        in_code ^= line.lstrip().startswith("```")
        if not in_code and (heading := HEADING.fullmatch(line)):
            lines = sections.setdefault(next(filter(heading.group, SECTIONS)), [])
            lines.append(heading["rest"] or "")
        else:
            lines.append(line)
    function = {name: "\n".join(sections.get(name, ())).strip() for name in SECTIONS}
    if not all(function.values()):
        raise Dropped("a section is missing")
    for name, entry in (("refcode", "main_solution"), ("input_generator", "input_generator")):
        blocks = BLOCK.findall(function[name])
        python = [code for label, code in blocks if label.lower().startswith("py")]
        function[name] = "\n\n".join(map(textwrap.dedent, python or [code for _, code in blocks]))
        if f"def {entry}(" not in function[name]:
            raise Dropped(f"no {entry}")
    return function | {"funcname": "main_solution", "ios": None}
