"""One rank's rows of each step, read a step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch

from ..data_mix.mixture import Mixture
from ..model.inputs import Inputs
from .world import World

Reading = Future[tuple[Inputs, np.ndarray]]


class Feed(Protocol):
    """Training samples, by their position in the run."""

    domains: list[str]
    pools: list[str]

    def rows(self, first: int, count: int) -> tuple[Inputs, np.ndarray]:
        """The samples, and how many of them came from each pool."""


class MixtureFeed:
    def __init__(self, mixture: Mixture) -> None:
        self.mixture, self.domains = mixture, mixture.domains
        self.pools = [pool.name for pool in mixture.pools]

    def rows(self, first: int, count: int) -> tuple[Inputs, np.ndarray]:
        batch = self.mixture.batch(first, count)
        arrays = batch.tokens[:, :-1], batch.tokens[:, 1:], batch.documents, batch.domains
        inputs = Inputs(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))
        return inputs, np.bincount(batch.pools, minlength=len(self.mixture.pools))


def read_ahead(feed: Feed, steps: range, batch_size: int, world: World) -> Iterator[Reading]:
    own = world.share(batch_size)

    def read(step: int) -> tuple[Inputs, np.ndarray]:
        inputs, samples = feed.rows((step - 1) * batch_size + own.start, len(own))
        if world.device.type == "cuda":
            with torch.cuda.device(world.device):  # or pinning would open the first GPU from every rank
                inputs = Inputs(*(tensor.pin_memory() for tensor in inputs))
        return inputs, samples

    with ThreadPoolExecutor(1) as thread:
        waiting = None
        for step in steps:
            ready, waiting = waiting, thread.submit(read, step)
            if ready:
                yield ready
        if waiting:
            yield waiting


def count_rows(reading: Reading, pools: int) -> list[int]:
    """The targets, the real tokens and each pool's samples in what was read, or zeros if that failed."""
    if reading.exception():
        return [0] * (2 + pools)
    inputs, samples = reading.result()
    return [int((inputs.targets >= 0).sum()), int((inputs.documents >= 0).sum()), *samples]


def raise_if_unread(reading: Reading) -> None:
    reading.result()
