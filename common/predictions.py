"""The verdict and feedback on a predicted input or output, for building data, rewards and evaluation."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .sandbox import Call, Sandbox
from .values import find_answer, same_value

MAX_SHOWN = 1024  # characters of a wrong result in feedback


class Verdict(NamedTuple):
    status: str  # correct, wrong, no answer, or the sandbox's status for a predicted input
    feedback: str


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def judge(question: Mapping[str, Any], response: str, sandbox: Sandbox) -> Verdict:
    """Check a response, given the question's `kind`, `output_json`, `refcode` and `funcname`.

    Any input that gives the output is right. Feedback on a predicted output is fixed text, so it
    cannot give the value away.
    """
    kind, expected = question["kind"], json.loads(question["output_json"])
    try:
        answer = find_answer(response, kind)
    except LookupError:
        return Verdict("no answer", f"Check: the response has no {kind} in the JSON form that was asked for.")
    correct = Verdict("correct", f"Check: the predicted {kind} is right.")
    if kind == "output":
        wrong = Verdict("wrong", "Check: the predicted output is wrong.")
        return correct if same_value(answer, expected) else wrong
    if not isinstance(answer, dict):
        return Verdict("no answer", "Check: the input must be an object with a key for each argument.")
    outcome = sandbox.run(Call(question["refcode"], question["funcname"], kwargs=answer))
    if not outcome.ok:
        return Verdict(outcome.status, f"Check: the code fails on the predicted input: {outcome.error}")
    if same_value(outcome.value, expected):
        return correct
    found = as_json(outcome.value)[:MAX_SHOWN]
    return Verdict("wrong", f"Check: the predicted input gives {found}, not {question['output_json']}.")
