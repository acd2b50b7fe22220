"""The processes that train one run: one alone, or those that torchrun started."""

import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..common.errors import Stopped, UserError
from ..common.files import digest
from ..common.progress import console
from ..common.workers import follow

T = TypeVar("T")
PATIENCE = timedelta(days=7)  # ranks wait while the leader prepares data, or another job trains the trunk
_joinings = itertools.count()

# The paper's model leaves too little of 80 GB to lose any to fragmentation. CUDA reads this as it starts.
os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Hosts talk over gloo, which never waits for the GPU. Each thread needs a group of its own.
    hosts: dist.ProcessGroup | None = None
    writers: dist.ProcessGroup | None = None

    @property
    def distributed(self) -> bool:
        return self.hosts is not None

    @property
    def leader(self) -> bool:
        return self.rank == 0

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    @property
    def description(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{self.size} × {name}" if self.distributed else name

    def in_background(self) -> "World":
        return replace(self, hosts=self.writers)

    def share(self, count: int) -> range:
        """This rank's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, counts: np.ndarray) -> np.ndarray:
        total = torch.tensor(counts)
        if self.distributed:
            dist.all_reduce(total, group=self.hosts)
        return total.numpy()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A user's or disk's error on one rank is raised on all, so that none hangs."""
        if not self.distributed:
            return [work()]
        try:
            outcome: Any = work()
        except (UserError, OSError) as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, group=self.hosts)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def once(self, work: Callable[[], T]) -> T:
        """The leader does the work, and every rank gets its result."""
        results: list[Any] = self.each(work if self.leader else lambda: None)
        return results[0]


ALONE = World(torch.device("cpu"))


def pick_device(wanted: str) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError(f"train.device is cuda, but torch {torch.__version__} finds no GPU")
    if wanted == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise UserError(f"this node has {torch.cuda.device_count()} GPUs: start one process for each")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join_world(wanted_device: str) -> Iterator[World]:
    """Under torchrun, one rank raises an error that several have, and the others only exit."""
    world, ending = World(pick_device(wanted_device)), not dist.is_initialized()
    if dist.is_torchelastic_launched():
        follow(os.getppid(), signal.SIGTERM)  # or a killed torchrun would leave its ranks training
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"moemix-{next(_joinings)}", store)  # it keeps earlier groups' addresses
        if not dist.is_initialized():
            dist.init_process_group(world.backend, store=store, rank=rank, world_size=size)
        hosts, writers = (dist.new_group(backend="gloo", timeout=PATIENCE) for _ in range(2))
        console.quiet = rank > 0
        world = World(world.device, rank, size, hosts, writers)
    try:
        yield world
    except BaseException as error:
        if world.distributed:
            ending = False  # ending NCCL waits for the other ranks, which may be waiting for this one
            with suppress(dist.DistError):
                if isinstance(error, UserError | OSError | Stopped) and store.add(digest(str(error)), 1) > 1:
                    sys.exit(error.status if isinstance(error, Stopped) else 2)
        raise
    finally:
        if ending and dist.is_initialized():  # Megatron makes a group for a lone process too
            dist.destroy_process_group()
