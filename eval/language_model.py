"""What scoring and generation need of a model, whether ours or Hugging Face's."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data_mix.tokenizer import encoder_for
from ..model.network import Transformer


@dataclass
class LanguageModel:
    hidden: Callable[[Tensor, Tensor, Any], Tensor]  # tokens [B, S], positions [B, S], attention -> [B, S, D]
    logits: Callable[[Tensor], Tensor]  # in fp32
    encode: Callable[[list[str]], list[list[int]]]  # adds no special token
    decode: Callable[[list[int]], str]
    start: list[int]  # the tokens that open a text
    ends: frozenset[int]
    context: int
    cache_bytes: int  # of one token's keys and values, at most
    device: torch.device
    chat: bool = False  # it was fine-tuned here, so it is asked in that format

    def shorten(self, prompt: list[int], length: int) -> list[int]:
        """The prompt's end, after the tokens that open a text."""
        if len(prompt) <= length:
            return prompt
        start = self.start[: length - 1]
        return start + prompt[len(start) - length :]


def from_network(network: Transformer, tokenizer_file: Path, eos: int, seq_len: int) -> LanguageModel:
    """A model that moemix trained. Its context is its training length, and eos opens every text."""
    encoder, config = encoder_for(tokenizer_file), network.config

    def encode(texts: list[str]) -> list[list[int]]:
        ids, bounds = encoder.encode(texts)
        return [ids[start:stop].tolist() for start, stop in pairwise(bounds.tolist())]

    return LanguageModel(
        hidden=lambda tokens, positions, attend: network.hidden(tokens, None, positions, attend)[0],
        logits=network.logits,
        encode=encode,
        decode=encoder.reference.decode,
        start=[eos],
        ends=frozenset([eos]),
        context=seq_len,
        cache_bytes=2 * config.layers * config.kv_heads * config.head_size * 4,
        device=next(network.parameters()).device,
    )
