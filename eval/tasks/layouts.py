"""Fields that a template cannot make. A layout returns a record's extra fields, or None to skip it."""

import base64
import json
import pickletools
import zlib
from collections.abc import Callable
from typing import Any

from ...common.errors import UserError
from ...common.records import Record
from .templates import as_list, field

Fields = dict[str, Any]
FROM_STDIN = "Write a Python program that reads standard input and prints the answer."


def _arc(record: Record, split: str) -> Fields:
    """Labels are letters in some records, and numbers from 1 in others."""
    return {"label": field(record, "choices.label").index(field(record, "answerKey"))}


def _mbpp(record: Record, split: str) -> Fields | None:
    """One file holds all splits, which the task's number tells apart."""
    number = int(field(record, "task_id"))
    own = (
        "prompt" if number <= 10 else "test" if number <= 510 else "validation" if number <= 600 else "train"
    )
    return {"code": field(record, "code").replace("\r\n", "\n").strip()} if own == split else None


def _mathbench(record: Record, split: str) -> Fields | None:
    return {} if record.key("options") else None


def _codemmlu(record: Record, split: str) -> Fields | None:
    """A record with an empty choice, or whose answer is the letter of none, is skipped."""
    choices, answer = field(record, "choices"), field(record, "answer")
    whole = len(choices) > 1 and all(choice and choice.strip() for choice in choices)
    return {} if whole and answer in list("ABCDEFGHIJ")[: len(choices)] else None


def _codeforces(record: Record, split: str) -> Fields | None:
    """open-r1/codeforces or xCodeEval. A problem that needs a judge of its own is skipped."""
    if record.key("sample_inputs"):
        sides = (as_list(field(record, name), name, record) for name in ("sample_inputs", "sample_outputs"))
        shown = cases = [{"input": given, "output": wanted} for given, wanted in zip(*sides, strict=True)]
        standard = "standard" in field(record, "input_from")
    else:
        shown, cases = field(record, "examples") or [], field(record, "official_tests")
        judged = field(record, "generated_checker", "interaction_format")
        standard = field(record, "input_mode") == "stdio" and not judged
    if not (standard and cases and field(record, "description")):
        return None
    examples = [f"Input:\n{case['input'].strip()}\nOutput:\n{case['output'].strip()}" for case in shown]
    return {"cases": cases, "shown": examples, "how_to_answer": FROM_STDIN}


def _livecodebench(record: Record, split: str) -> Fields:
    starter = field(record, "starter_code")
    return {
        "cases": lambda: _livecodebench_cases(record),  # unpacked, all of them take gigabytes
        "function": (name := json.loads(field(record, "metadata")).get("func_name")) and f"Solution().{name}",
        "how_to_answer": f"Complete this Python class.\n{starter.rstrip()}" if starter else FROM_STDIN,
    }


def _livecodebench_cases(record: Record) -> list[Fields]:
    private = record.fields.get("private_test_cases") or "[]"
    try:
        if not private.startswith("["):
            # A pickle of one JSON string. Its opcodes are read, never run.
            opcodes = pickletools.genops(zlib.decompress(base64.b64decode(private)))
            private = next(text for _, text, _ in opcodes if isinstance(text, str))
        return json.loads(field(record, "public_test_cases")) + json.loads(private)
    except (AttributeError, StopIteration, TypeError, ValueError, zlib.error) as error:
        raise UserError(f"{record.place}: its test cases are cut off or damaged: {error}") from None


LAYOUTS: dict[str, Callable[[Record, str], Fields | None]] = {
    "arc": _arc,
    "codeforces": _codeforces,
    "codemmlu": _codemmlu,
    "livecodebench": _livecodebench,
    "mathbench": _mathbench,
    "mbpp": _mbpp,
}
