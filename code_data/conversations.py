"""Instruction records as users keep them: Alpaca, Dolly, ShareGPT and `messages`.

A record that fits none of these raises ValueError, to which the caller adds its place.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

Fields = Mapping[str, Any]
TURNS = ("messages", "conversations", "conversation")
SYSTEMS = ("system", "system_prompt")
PROMPTS = ("instruction", "prompt", "question")
CONTEXTS = ("input", "context")
RESPONSES = ("output", "response", "completion", "answer")
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}


def is_conversation(fields: Fields) -> bool:
    return bool(_key(fields, TURNS) or (_key(fields, PROMPTS) and _key(fields, RESPONSES)))


def to_messages(fields: Fields) -> list[dict[str, str]]:
    """The turns, each with a `role` (system, user, assistant, ...) and its `content`."""
    system = [{"role": "system", "content": text}] if (text := _text(fields, SYSTEMS)) else []
    if turns := _key(fields, TURNS):
        if not isinstance(fields[turns], list):
            raise ValueError(f"{turns!r} should be a list of turns")
        messages = [_message(turn) for turn in fields[turns]]
        return messages if any(turn["role"] == "system" for turn in messages) else system + messages
    if not is_conversation(fields):
        raise ValueError("expected `messages`, `conversations`, or `instruction` with `output` or `response`")
    answer = {"role": "assistant", "content": _text(fields, RESPONSES)}
    return [*system, {"role": "user", "content": to_prompt(fields)}, answer]


def to_prompt(fields: Fields) -> str:
    """The first request, with its input or context. The record needs no response."""
    if _key(fields, TURNS):
        return next((turn["content"] for turn in to_messages(fields) if turn["role"] == "user"), "")
    if not _key(fields, PROMPTS):
        raise ValueError("expected `instruction`, `messages` or `conversations`")
    return "\n\n".join(filter(str.strip, (_text(fields, PROMPTS), _text(fields, CONTEXTS))))


def with_responses(fields: Fields, responses: Sequence[str]) -> dict[str, Any]:
    """The record in its own format, with these in place of the assistant's turns."""
    if not (turns := _key(fields, TURNS)):
        return {**fields, str(_key(fields, RESPONSES)): responses[0]}
    new = iter(responses)

    def replaced(turn: Fields) -> Fields:
        message = _message(turn)
        if message["role"] != "assistant" or (text := next(new)) == message["content"]:
            return turn
        return {**turn, str(_key(turn, ("content", "value"))): text}

    return {**fields, turns: [replaced(turn) for turn in fields[turns]]}


def _message(turn: Any) -> dict[str, str]:
    if not isinstance(turn, Mapping) or not (role := _text(turn, ("role", "from")).strip().lower()):
        raise ValueError(f"a turn needs `role` and `content`, or `from` and `value`, not {turn!r:.60}")
    return {"role": ROLES.get(role, role), "content": _text(turn, ("content", "value"))}


def _key(fields: Fields, names: tuple[str, ...]) -> str | None:
    """The first of these that the record fills, in any letter case."""
    for key in _spellings(tuple(fields), names):
        if fields[key] is not None:
            return key
    return None


@lru_cache(256)
def _spellings(keys: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [key for name in names for key in keys if key.strip().casefold() == name]


def _text(fields: Fields, names: tuple[str, ...]) -> str:
    if not (key := _key(fields, names)):
        return ""
    if not isinstance(fields[key], str | int | float):
        raise ValueError(f"{key!r} should be text, not {fields[key]!r:.60}")
    text = str(fields[key])
    text.encode()  # half of a surrogate pair raises a ValueError here, rather than in a tokenizer
    return text
