"""Batched generation with a KV cache, shared prefixes and stop strings."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .attention import UNSEEN, Branches, Cache, KeysValues
from .batching import batches, padded, shared_prefixes
from .language_model import LanguageModel

LEAD = 8  # tokens of the prompt decoded with a response: some decoders drop a text's first space


@dataclass
class Completion:
    """A prompt, and what `generate` makes of it."""

    prompt: list[int]
    family: Hashable = None  # prompts of one family begin alike
    seed: int = 0
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    truncated: bool = False  # the context cut the prompt or the response


def prompt_room(context: int, max_tokens: int) -> int:
    """The longest prompt that leaves the response its `max_tokens`, or else half the context."""
    return context - min(max_tokens - 1, context // 2)


@torch.inference_mode()
def generate(
    model: LanguageModel,
    completions: Sequence[Completion],
    max_tokens: int,
    stop: Sequence[str] = (),
    temperature: float = 0.0,
    advance: Callable[[float], None] = lambda _: None,
) -> None:
    """Fill in each completion's text, up to its first stop string. A sample depends on its own seed alone."""
    room = prompt_room(model.context, max_tokens)
    for completion in completions:
        if len(completion.prompt) > room:
            completion.prompt = model.shorten(completion.prompt, room)
            completion.family, completion.truncated = None, True
    prompts, families = [each.prompt for each in completions], [each.family for each in completions]
    for indices, shared, prefix in shared_prefixes(model, prompts, families):
        waiting = sorted((completions[index] for index in indices), key=lambda each: -len(each.prompt))
        while waiting:
            new_tokens = min(max_tokens, model.context)
            count = _rows(model, len(waiting[0].prompt) - shared + new_tokens)
            batch, waiting = waiting[:count], waiting[count:]
            cache, hidden = _read_prompts(model, batch, shared, prefix, new_tokens)
            _extend(model, batch, cache, hidden, max_tokens, stop, temperature, advance)
    for completion in completions:
        lead = completion.prompt[-LEAD:]
        text = model.decode(lead + completion.tokens)[len(model.decode(lead)) :]
        completion.text = text[: min((text.find(end) for end in stop if end in text), default=None)]


def _rows(model: LanguageModel, length: int) -> int:
    on_gpu = model.device.type == "cuda"
    memory = torch.cuda.mem_get_info(model.device)[0] // 3 if on_gpu else 2**31
    return max(1, min(1024 if on_gpu else 256, memory // (length * model.cache_bytes)))


def _read_prompts(
    model: LanguageModel, batch: list[Completion], shared: int, prefix: KeysValues, new_tokens: int
) -> tuple[Cache, Tensor]:
    """The cache of the prompts, which come longest first, and the hidden state of each one's last token."""
    lengths = [len(each.prompt) - shared for each in batch]
    positions = padded([range(shared, shared + length) for length in lengths], model.device, UNSEEN)
    cache, last = Cache(prefix, positions, new_tokens), []
    for indices in batches(lengths, model.device, shared):
        rows = slice(indices[0], indices[-1] + 1)
        tokens = padded([each.prompt[shared:] for each in batch[rows]], model.device)
        at = torch.arange(shared, shared + tokens.shape[1], device=model.device).expand_as(tokens)
        attend = Branches(prefix, at, torch.zeros_like(tokens[:1]).expand_as(tokens), keep=True)
        hidden = model.hidden(tokens, at, attend)
        last.append(hidden[range(len(indices)), [length - 1 for length in lengths[rows]]])
        cache.fill(rows, attend.kept)
    return cache, torch.cat(last)


def _extend(
    model: LanguageModel,
    live: list[Completion],
    cache: Cache,
    hidden: Tensor,
    max_tokens: int,
    stop: Sequence[str],
    temperature: float,
    advance: Callable[[float], None],
) -> None:
    tail = max((len(end.encode()) for end in stop), default=0) + 1  # a token is at least a byte

    def finished(completion: Completion, token: int) -> bool:
        if token in model.ends:
            return True
        completion.tokens.append(token)
        recent = model.decode(completion.tokens[-tail:]) if stop else ""
        if len(completion.tokens) == max_tokens or any(end in recent for end in stop):
            return True
        full = len(completion.prompt) + len(completion.tokens) > model.context
        completion.truncated |= full
        return full

    while True:
        chosen = _choose(model.logits(hidden), live, temperature)
        done = [finished(each, token) for each, token in zip(live, chosen, strict=True)]
        advance(sum(done))
        count = len(live) - sum(done)
        if not count:
            return
        if count < len(live):  # the last rows move into the gaps, so that finished rows cost nothing
            gaps = (row for row in range(count) if done[row])
            moves = dict(zip(gaps, (row for row in range(count, len(live)) if not done[row]), strict=True))
            cache.shrink(count, moves)
            live = [live[moves.get(row, row)] for row in range(count)]
        newest = [(each.tokens[-1], len(each.prompt) + len(each.tokens) - 1) for each in live]
        tokens, positions = torch.tensor(newest, device=model.device).T.contiguous()
        cache.advance(positions)
        hidden = model.hidden(tokens[:, None], positions[:, None], cache)[:, 0]


def _choose(logits: Tensor, live: list[Completion], temperature: float) -> list[int]:
    if temperature < 1e-6:  # a smaller one could overflow
        return (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()  # NumPy is 5x as fast
    draws = [[np.random.default_rng((each.seed, len(each.tokens))).random()] for each in live]
    cumulative = (logits / temperature).softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, cumulative.new_tensor(draws) * cumulative[:, -1:])[:, 0].tolist()
