"""Prompts for input and output prediction, and the conversations and samples made of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...common.predictions import as_json

REASON = "Reason step by step in words, without writing code. End with"
TASKS = {
    "output": "Work out the output for this input:\n\n{given}\n\n"
    + REASON
    + ' the JSON {{"output": <the output>}}.',
    "input": "Find an input that gives this output:\n\n{given}\n\n"
    + REASON
    + ' the JSON {{"input": <the input>}}, where the input is an object with a key for each argument.',
}
REFERENCE = "For reference, `{funcname}` in this code computes the output:\n\n```python\n{refcode}\n```"
REVISE = "Find the mistake, and answer again in the same form."


def questions(function: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Two for each pair. Values are JSON text, since Arrow has no column for values of mixed types."""
    context = [function["problem_description"], function["io_requirements"], REFERENCE.format_map(function)]
    asked: Counter[str] = Counter()
    for number, pair in enumerate(function["ios"]):
        for kind, given in (("output", "input"), ("input", "output")):
            task = TASKS[kind].format(given=as_json(pair[given]))
            yield {
                "id": f"{function['function_id']}-{number}-{kind}",
                "function_id": function["function_id"],
                "function_rank": int(function["function_id"][:8], 16) / 16**8,
                "pair": number,
                "kind": kind,
                "repeat": asked[task],  # inputs that share an output share a prompt
                "prompt": "\n\n".join(filter(None, (*context, task))),
                "answer": as_json({kind: pair[kind]}),
                "refcode": function["refcode"],
                "funcname": function["funcname"],
                "output_json": as_json(pair["output"]),
            }
            asked[task] += 1


def turns(row: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each response so far, with its feedback."""
    number = 1
    while row.get(f"turn_{number}"):
        yield row[f"turn_{number}"], row[f"feedback_{number}"]
        number += 1


def conversation(row: Mapping[str, Any]) -> list[dict[str, str]]:
    """The messages that ask for the next response."""
    messages = [{"role": "user", "content": row["prompt"]}]
    for response, feedback in turns(row):
        messages.append({"role": "assistant", "content": response})
        messages.append({"role": "user", "content": f"{feedback} {REVISE}"})
    return messages


def joined(row: Mapping[str, Any]) -> str:
    """The CodeI/O++ response: every turn and its feedback."""
    return "\n\nLet me try again.\n\n".join(f"{turn}\n\n{feedback}" for turn, feedback in turns(row))


def bare(row: Mapping[str, Any]) -> dict[str, Any]:
    """The question, with a prompt that asks for the answer and no reasoning."""
    return {**row, "prompt": "Reply with only".join(row["prompt"].rsplit(REASON, 1))}


def example(row: Mapping[str, Any], response: str) -> dict[str, Any]:
    """The row, with `messages` for fine-tuning and `text` for pretraining."""
    messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": response}]
    return {**row, "messages": messages, "text": f"{row['prompt']}\n\n{response}"}
