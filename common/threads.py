"""Work that waits on other processes or servers, spread over threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Iterator[R]:
    """Like `map`. Each thread may be `ahead` items past a slow one, which bounds the memory used."""
    pending: deque[AsyncResult[R]] = deque()
    with ThreadPool(threads) as pool:  # unlike an executor's, its threads do not hold up Ctrl-C
        for item in items:
            pending.append(pool.apply_async(function, (item,)))
            while pending and (pending[0].ready() or len(pending) >= threads * ahead):
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()


def interruptibly(work: Callable[[], R]) -> R:
    """Wait in a thread for native code, which would not notice Ctrl-C until it is done."""
    with ThreadPool(1) as thread:
        return thread.apply(work)
