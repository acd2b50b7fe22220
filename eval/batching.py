"""Batches with little padding, and prefixes that are read once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .attention import Branches, KeysValues
from .language_model import LanguageModel

MIN_FAMILY = 4  # fewer prompts than this gain more from a full batch than from their own prefix


def batches(lengths: Sequence[int], device: torch.device, shared: int = 0) -> Iterator[list[int]]:
    """Indices of rows of similar length, the longest first. Every row also attends to `shared` tokens."""
    tokens = 32768 if device.type == "cuda" else 4096
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[batch[0]] if batch else 0
        full = (len(batch) + 1) * (longest + shared // 8) > tokens
        ragged = len(batch) * (longest - lengths[index]) > tokens / 32
        if batch and (full or ragged):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def padded(rows: Sequence[Sequence[int] | np.ndarray], device: torch.device, fill: int = 0) -> Tensor:
    block = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for place, row in zip(block, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(block).to(device)


def common_length(rows: Sequence[list[int]]) -> int:
    """How many tokens all the rows begin with."""
    low, high = min(rows), max(rows)
    return next((at for at, (a, b) in enumerate(zip(low, high, strict=False)) if a != b), len(low))


def shared_prefixes(
    model: LanguageModel, prompts: Sequence[list[int]], families: Sequence[Hashable]
) -> Iterator[tuple[list[int], int, KeysValues]]:
    """For each family: its indices, how many tokens its prompts begin with, and their keys and values."""
    members = defaultdict(list)
    for index, family in enumerate(families):
        members[family].append(index)
    large = [indices for indices in members.values() if len(indices) >= MIN_FAMILY]
    rest = [index for indices in members.values() if len(indices) < MIN_FAMILY for index in indices]
    for indices in filter(None, [*large, rest]):
        length = common_length([prompts[index][:-1] for index in indices])
        if not length:
            yield indices, 0, {}
            continue
        tokens = padded([prompts[indices[0]][:length]], model.device)
        positions = torch.arange(length, device=model.device)[None]
        attend = Branches({}, positions, torch.zeros_like(tokens), keep=True)
        model.hidden(tokens, positions, attend)
        yield indices, length, attend.kept
