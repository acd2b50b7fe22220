"""Bits per byte of held-out documents."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..model.network import Transformer
from .batching import batches, padded
from .scores import Scores
from .scoring import token_nats


@torch.inference_mode()
def score_documents(
    model: Transformer,
    name: str,
    documents: Sequence[np.ndarray],
    byte_lengths: np.ndarray,
    seq_len: int,
    advance: Callable[[float], None] = lambda _: None,
) -> Scores:
    """Score every token of text once, in windows of `seq_len` that each hold one document alone.

    Each document ends in eos. That token holds no text, so it is not scored: it opens the document instead.
    """
    device = next(model.parameters()).device
    owners, windows = [], []
    for number, document in enumerate(documents):
        opened = np.roll(document, 1)
        for start in range(0, len(opened) - 1, seq_len):
            owners.append(number)
            windows.append(opened[start : start + seq_len + 1])
    lengths = np.array([len(window) - 1 for window in windows])
    nats = np.zeros(len(windows))
    for batch in batches(lengths.tolist(), device):
        tokens = padded([windows[index] for index in batch], device, -1)
        scored = tokens[:, 1:] >= 0
        hidden, _ = model.hidden(tokens[:, :-1].clamp(min=0))
        losses = token_nats(model.logits, hidden[scored], tokens[:, 1:][scored])
        nats[batch] = np.add.reduceat(losses, lengths[batch].cumsum() - lengths[batch])
        advance(len(losses))
    bits = np.bincount(owners, nats, len(documents)) / math.log(2)
    return Scores(
        name, "domain", [str(number) for number in range(len(documents))], bits=bits, bytes=byte_lengths
    )
