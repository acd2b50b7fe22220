"""Weights both ways between our layout and Megatron's, and as blocks in a checkpoint. Needs no Megatron."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...model.config import ModelConfig
from ...model.network import Transformer, initialize_tensor
from ...model.ops import Ops
from ..slices import Slices

# Fills a block of a whole tensor in Megatron's layout, given `KIND/NAME`, the block's offset and the block.
Source = Callable[[str, Sequence[int], Tensor], None]

# The ends of Megatron's keys. Its local and Transformer Engine layers differ in one.
NAMES = {
    "word_embeddings.weight": "embedding.master",
    "final_layernorm.weight": "norm",
    "output_layer.weight": "head.master",
    "linear_qkv.layer_norm_weight": "attention_norm",
    "linear_qkv.weight": "qkv.master",
    "q_layernorm.weight": "q_norm",
    "k_layernorm.weight": "k_norm",
    "linear_proj.weight": "out.master",
    "linear_fc1.layer_norm_weight": "feed_forward_norm",
    "pre_mlp_layernorm.weight": "feed_forward_norm",
    "router.weight": "router.weight.master",
    "linear_fc1.weight": "up.master",
    "linear_fc2.weight": "down.master",
}


def our_name(key: str) -> str:
    """Our name for a key such as decoder.layers.3.mlp.router.weight."""
    words = key.split(".")
    return (f"blocks.{words[2]}." if words[1] == "layers" else "") + NAMES[".".join(words[-2:])]


def _qkv_rows(config: ModelConfig) -> Tensor:
    """Our row for each of Megatron's, which has every key head's queries, key and value together."""
    keys = config.kv_heads * config.head_size
    parts = torch.arange(config.qkv_width).split([config.heads * config.head_size, keys, keys])
    return torch.cat([part.view(config.kv_heads, -1) for part in parts], 1).flatten()


def block_name(name: str, offset: Sequence[int], shape: Sequence[int]) -> str:
    return f"{name}[{','.join(f'{at}:{at + size}' for at, size in zip(offset, shape, strict=True))}]"


def _overlap(*blocks: tuple[Sequence[int], Sequence[int]]) -> list[tuple[slice, ...]]:
    """What blocks, each an offset and a shape, have in common: an index into each of them."""
    starts = [max(ats) for ats in zip(*(offset for offset, _ in blocks), strict=True)]
    ends = ([at + size for at, size in zip(*block, strict=True)] for block in blocks)
    stops = [max(start, min(ats)) for start, *ats in zip(starts, *ends, strict=True)]
    return [
        tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, offset, strict=True))
        for offset, _ in blocks
    ]


def blocks_of_span(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and shapes of the blocks that hold, in order, a flattened tensor's [start:stop]."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        offset = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(
            axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start
        )
        count = min((stop - start) // strides[axis], shape[axis] - offset[axis])
        yield offset, [*[1] * axis, count, *shape[axis + 1 :]]
        start += count * strides[axis]


def outlines_of(config: ModelConfig, vocab_size: int) -> dict[str, Tensor]:
    with torch.device("meta"):
        return Transformer(config, vocab_size, Ops()).state_dict()


def initial(config: ModelConfig, vocab_size: int, seed: int) -> Source:
    """The built-in engine's first state. Only the rows asked for are made: the whole may fit on no GPU."""
    outlines = outlines_of(config, vocab_size)

    def fill(name: str, offset: Sequence[int], into: Tensor) -> None:
        kind, _, name = name.partition("/")
        shape = outlines[name].shape
        here, there = _overlap((offset, into.shape), ([0] * len(shape), shape))
        if not into.zero_()[here].numel() or kind != "model":
            return
        rows = _qkv_rows(config) if ".qkv." in name else torch.arange(shape[:-1].numel()).view(shape[:-1])
        rows = rows[there[:-1]]
        values = into.new_empty(*rows.shape, shape[-1])
        initialize_tensor(values, name, seed, config.init_std, rows.flatten())
        into[here] = values[..., there[-1]]

    return fill


def stored(slices: Slices, config: ModelConfig, vocab_size: int) -> Source:
    """A checkpoint's state, whatever the parallel sizes that wrote it."""
    outlines = outlines_of(config, vocab_size)
    blocks: dict[str, list] = {}
    for label, parts in slices.parts.items():
        name, _, index = label.partition("[")
        spans = [(int(start), int(stop)) for start, stop in re.findall(r"(\d{1,9}):(\d{1,9})", index)]
        block = [start for start, _ in spans], [stop - start for start, stop in spans]
        outline = outlines.get(name.partition("/")[2])
        if outline is None or outline.ndim != len(spans) or parts[0].get_shape() != [math.prod(block[1])]:
            raise slices.foreign(f"holds {label}")
        blocks.setdefault(name, []).append((block, parts[0]))

    def fill(name: str, offset: Sequence[int], into: Tensor) -> None:
        real = [0] * into.ndim, outlines[name.partition("/")[2]].shape  # without the vocabulary's padding
        missing = into.zero_()[_overlap((offset, into.shape), real)[0]].numel()
        for block, values in blocks.get(name, ()):
            here, there, _ = _overlap((offset, into.shape), block, real)
            if count := into[here].numel():
                into[here] = values[:].view(block[1])[there]
                missing -= count
        if missing:
            raise slices.foreign(f"lacks values of {name}")

    return fill


def reader(slices: Slices, config: ModelConfig, vocab_size: int) -> Callable[[str, Tensor], None]:
    """Fills a whole tensor in our layout, given its `KIND/NAME`, from a checkpoint of the Megatron engine."""
    fill = stored(slices, config, vocab_size)

    def read(name: str, into: Tensor) -> None:
        fill(name, [0] * into.ndim, into)
        if ".qkv." in name:
            into[_qkv_rows(config)] = into.clone()

    return read
