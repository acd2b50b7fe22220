"""The one client for OpenAI-compatible chat servers: concurrent, retrying and cached on disk."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from pydantic import Field, field_validator

from .cache import Cache
from .errors import UserError, require
from .progress import note, short
from .settings import Count, Settings
from .threads import ordered_map

Prompt = str | Sequence[Mapping[str, str]]  # a user's message, or a conversation

KEY_VARIABLE = "MOEMIX_API_KEY"  # not OPENAI_API_KEY, which would then go to whichever server is named
BYTES_PER_TOKEN = 3.5
MAX_FAULTS_IN_A_ROW = 16
CONNECT_SECONDS = 10
PLAIN_HEADERS = ("accept", "connection", "content-", "host", "user-agent", "x-stainless-")
# Some chat templates put the opening tag in the prompt.
THOUGHTS = re.compile(r"\s*<think>.*?(</think>\s*|\Z)|((?!<think>|```).)*?^</think>$\s*", re.S | re.M)
REFUSAL = re.compile(
    r"\W*((I.m|I am) (very |really )?sorry|sorry|I apologi[sz]e|unfortunately|as an AI[\w ]*)?[,.]? ?(but )?"
    r"I(.m| am)? (can.?not|can.t|won.t|will not|unable to|not able to) "
    r"(help|assist|comply|fulfil|provide|do that|do this|continue|generate|create)",
    re.IGNORECASE,
)


class LLMSettings(Settings):
    server: str  # no default: nothing is sent until the user names one
    model: str = Field(min_length=1)
    max_tokens: Count = 4096
    temperature: float | None = Field(None, ge=0)  # None leaves it to the server
    concurrency: int = Field(16, ge=1, le=1000)
    timeout: float = Field(600, gt=0, le=86_400)
    retries: int = Field(6, ge=0)

    @field_validator("server")
    @classmethod
    def _address(cls, server: str) -> str:
        parts = urlsplit(server.strip())
        if parts.username or parts.password or parts.query:
            raise ValueError(f"give the address alone, and any key in {KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected an address such as http://localhost:8000/v1")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") if parts.path.strip("/") else "/v1"
        return f"{parts.scheme}://{parts.netloc}{path}"


@dataclass(frozen=True)
class Sample:
    """Each `number` gets its own reply to the prompt. A bare prompt is number 0."""

    prompt: Prompt
    number: int


@dataclass(frozen=True)
class Reply:
    """A whole answer, or no text and the `failure`: empty, cut off, refused, rejected or no answer."""

    text: str = ""
    failure: str = ""
    detail: str = ""  # what went wrong with a request that was rejected or had no answer

    @property
    def ok(self) -> bool:
        return not self.failure


@dataclass
class Estimate:
    requests: int = 0  # still to be sent
    cached: int = 0
    prompt_tokens: int = 0
    most_reply_tokens: int = 0

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests to send ({self.cached:,} more are cached): about "
            f"{short(self.prompt_tokens)} prompt tokens, and at most {short(self.most_reply_tokens)} in reply"
        )


class LLM(AbstractContextManager["LLM"]):
    """Threads may share one. `cache` is an SQLite file, which is made if it is missing."""

    def __init__(self, settings: LLMSettings, cache: Path) -> None:
        require("llm", "openai")
        import openai

        self.settings = settings
        self.tokens = {"prompt_tokens": 0, "completion_tokens": 0}  # as the server counted them, in this run
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError(f"{KEY_VARIABLE} holds a space or a character that no key has")
        self._cache = Cache(cache)
        self._client = openai.OpenAI(
            base_url=settings.server,
            api_key="none",
            timeout=openai.Timeout(settings.timeout, connect=min(settings.timeout, CONNECT_SECONDS)),
            max_retries=settings.retries,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._set_headers]}
            ),
        )
        self._lock = threading.Lock()
        self._asking: WeakValueDictionary[bytes, threading.Lock] = WeakValueDictionary()
        self._has_answered = False
        self._limit = "max_tokens"  # many servers know no other name for it

    def estimate(self, prompts: Iterable[Prompt | Sample]) -> Estimate:
        """What `map` would cost. Sends nothing."""
        estimate = Estimate()
        for prompt in prompts:
            request, name = self._request(prompt)
            if self._cached(name):
                estimate.cached += 1
                continue
            size = sum(len(message["content"].encode(errors="replace")) for message in request["messages"])
            estimate.requests += 1
            estimate.prompt_tokens += round(size / BYTES_PER_TOKEN)
            estimate.most_reply_tokens += self.settings.max_tokens
        return estimate

    def complete(self, prompt: Prompt | Sample) -> Reply:
        request, name = self._request(prompt)
        with self._lock:
            asking = self._asking.setdefault(name, threading.Lock())
        with asking:  # equal prompts wait for one answer
            if not (reply := self._cached(name)):
                reply = self._send(request)
                if reply.detail:  # not paid for, and perhaps not for good
                    return reply
                self._cache.put(name, [reply.text, reply.failure, self.settings.max_tokens])
        self._has_answered = True
        return reply

    def map(self, prompts: Iterable[Prompt | Sample]) -> Iterator[Reply]:
        """The replies, in order. Raises UserError if the server is down or takes no request at all."""
        faults, reply, told = 0, Reply(), set()
        for reply in ordered_map(self.complete, prompts, self.settings.concurrency, ahead=32):
            is_fault = reply.failure == "no answer" or (reply.detail and not self._has_answered)
            faults = faults + 1 if is_fault else 0
            if faults == MAX_FAULTS_IN_A_ROW:
                break
            if reply.detail and reply.failure not in told:
                told.add(reply.failure)
                note(f"The first request counted as {reply.failure!r}: {reply.detail}")
            yield reply
        if faults == MAX_FAULTS_IN_A_ROW or (faults and not self._has_answered):
            raise UserError(f"{self.settings.server}: {reply.detail}. Run again to go on from here")

    def _request(self, prompt: Prompt | Sample) -> tuple[dict[str, Any], bytes]:
        """The request, and its name in the cache. The server's address may change between runs."""
        sample = prompt if isinstance(prompt, Sample) else Sample(prompt, 0)
        turns = sample.prompt
        if isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
        request: dict[str, Any] = {"model": self.settings.model, "messages": messages}
        if self.settings.temperature is not None:
            request["temperature"] = self.settings.temperature
        return request, Cache.name([request, sample.number])

    def _set_headers(self, request: Any) -> None:
        """The openai package adds headers from OPENAI_ variables, which hold keys for some other server."""
        for name in list(request.headers):
            if not name.startswith(PLAIN_HEADERS):
                del request.headers[name]
        request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _cached(self, name: bytes) -> Reply | None:
        """A reply that was cut off stands only until it is given more room."""
        if not (stored := self._cache.get(name)):
            return None
        text, failure, room = stored
        return None if failure == "cut off" and room < self.settings.max_tokens else Reply(text, failure)

    def _send(self, request: dict[str, Any]) -> Reply:
        import openai

        limit: dict[str, Any] = {self._limit: self.settings.max_tokens}
        try:
            content = self._client.chat.completions.with_raw_response.create(**request, **limit).content
        except openai.APIStatusError as error:
            if "max_tokens" in limit and "Use 'max_completion_tokens'" in error.response.text:
                self._limit = "max_completion_tokens"  # as OpenAI's reasoning models ask, wherever they run
                return self._send(request)
            status = error.status_code
            detail = f"status {status}: {' '.join(self._hide_key(error.response.text).split())[:300]}"
            if status in (400, 413, 422):  # of this request, such as its length
                return Reply(failure="rejected", detail=detail)
            if status in (408, 409, 429) or status >= 500:
                return Reply(failure="no answer", detail=detail)
            hint = f"Set {KEY_VARIABLE} to its key" if status in (401, 403) else "Check the address and model"
            raise UserError(f"{self.settings.server}: {detail}. {hint}") from None
        except openai.APIConnectionError as error:
            detail = self._hide_key(f"{error} {error.__cause__ or ''}").strip(". ")
            if type(error.__cause__).__name__.startswith("Connect"):  # no fault of this request's
                raise UserError(f"{self.settings.server}: {detail}. Run again once it is up") from None
            return Reply(failure="no answer", detail=detail)
        except UnicodeEncodeError:
            return Reply(failure="rejected", detail="the prompt holds half of a surrogate pair")
        try:
            return self._read(json.loads(content))
        except (ValueError, LookupError, TypeError, AttributeError):
            return Reply(failure="no answer", detail="the reply is not a chat completion")

    def _read(self, completion: dict[str, Any]) -> Reply:
        with self._lock:
            for kind in self.tokens:
                self.tokens[kind] += (completion.get("usage") or {}).get(kind) or 0
        choice = completion["choices"][0]
        text, ending = choice["message"].get("content") or "", choice.get("finish_reason")
        text.encode()  # a ValueError if it holds half of a surrogate pair
        if thoughts := THOUGHTS.match(text):  # as a server with a reasoning parser would
            text = text[thoughts.end() :]
        if choice["message"].get("refusal") or ending == "content_filter" or REFUSAL.match(text):
            return Reply(failure="refused")
        if ending in ("length", "model_length"):
            return Reply(failure="cut off")
        if ending not in ("stop", "eos", "eos_token", "stop_sequence", "end_turn"):  # such as vLLM's "abort"
            return Reply(failure="no answer", detail=self._hide_key(f"the reply ended with {ending!r}"))
        if not text.strip():
            return Reply(failure="empty")
        # A short key, such as EMPTY, is a placeholder that an honest answer may hold.
        return Reply(self._hide_key(text) if len(self._key) >= 8 else text)

    def _hide_key(self, text: str) -> str:
        """Servers echo keys."""
        return text.replace(self._key, "[key]") if self._key else text

    def close(self) -> None:
        self._client.close()
        self._cache.close()

    def __exit__(self, *_: object) -> None:
        self.close()
