"""Choose a micro-batch, and whether to recompute, so that a step fits in memory."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..common.errors import UserError
from ..model.config import ModelConfig
from ..model.memory import estimate
from ..model.ops import Ops
from .settings import TrainSettings
from .world import World

AMPLE_TOKENS = {"cuda": 65_536, "cpu": 8192}  # in one pass; more would gain little
USABLE = 0.95  # the rest is for the allocator's waste, NCCL and compiled kernels


class Fit(NamedTuple):
    micro_batch: int
    recompute: bool
    graphed: bool = False  # whether steps are replayed as a CUDA graph

    @property
    def description(self) -> str:
        return (
            f"micro-batch {self.micro_batch}"
            + ", recomputed" * self.recompute
            + ", CUDA graph" * self.graphed
        )


def peak_bytes(config: ModelConfig, vocab_size: int, seq_len: int, ops: Ops, fit: Fit, ranks: int) -> int:
    """The calculated peak on one of `ranks` devices."""
    memory = estimate(config, vocab_size, seq_len, ops.precision, ops.kernels, fit.recompute)
    masters = memory.masters
    if ranks > 1 and ops.kernels == "triton":  # only the embedding has no low-precision copy
        masters = memory.masters // ranks + 4 * vocab_size * config.hidden
    gradients, moments = memory.masters, 2 * memory.masters // ranks
    return masters + gradients + moments + memory.copies + memory.activations(fit.micro_batch * seq_len)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gc.collect()  # the previous run's engine
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_to_memory(
    config: ModelConfig, vocab_size: int, ops: Ops, settings: TrainSettings, world: World
) -> Fit:
    """The best micro-batch that fits, with recomputation only if nothing fits without it."""
    rows = math.ceil(settings.batch_size / world.size)
    largest = min(max(AMPLE_TOKENS[world.device.type] // settings.seq_len, 1), rows)
    # A smaller last pass is a second shape to compile for, so a divisor is worth one twice its size.
    sizes = sorted(range(1, largest + 1), key=lambda size: -size / (2 if rows % size else 1))
    if settings.micro_batch:
        sizes = [min(settings.micro_batch, rows)]
    recomputes = (False, True) if settings.recompute is None else (settings.recompute,)
    fits = [Fit(size, recompute) for recompute in recomputes for size in sizes]
    room = USABLE * free_bytes(world.device)

    def needs(fit: Fit, ranks: int = world.size) -> int:
        return peak_bytes(config, vocab_size, settings.seq_len, ops, fit, ranks)

    if fitting := next((fit for fit in fits if needs(fit) <= room), None):
        # A capture cannot free cached memory to make room. Ranks free their weights within a step, and the
        # reference's grouped matmul may read its offsets on the host: a graph could hold neither.
        can_capture = 2 * needs(fitting) <= room and ops.kernels == "triton" and not world.distributed
        return fitting._replace(graphed=settings.cuda_graph and can_capture)
    if settings.micro_batch and settings.recompute is not None:
        return fits[0]  # the user may know better than the estimate
    advice = "choose a smaller model or a shorter train.seq_len"
    if needs(Fit(1, True)) <= room:
        advice = "leave out train.micro_batch and train.recompute, to have them chosen"
    elif world.device.type == "cpu":
        advice = f"use a GPU, or {advice}"
    elif ranks := next((2**n for n in range(1, 11) if needs(Fit(1, True), 2**n) <= room), None):
        advice = f"run it under torchrun on {ranks} or more GPUs, or {advice}"
    raise UserError(
        f"model {config.preset} needs about {needs(fits[-1]) / 2**30:.0f} GiB at {fits[-1].description}, "
        f"and {world.description} has room for {room / 2**30:.0f} GiB: {advice}"
    )


@contextmanager
def explained_shortage(fit: Fit) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"out of GPU memory at {fit.description}. Lower train.micro_batch, set train.recompute=true, "
            "or use more GPUs (with megatron, raise the parallel sizes). "
            "None of these changes the result, and the run goes on from its last checkpoint"
        ) from error
