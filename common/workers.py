"""Work cut into batches, and a pool of worker processes that keeps order and reads only a little ahead."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain, islice
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TypeVar

from .errors import UserError
from .progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


def cores() -> int:
    """The cores that this process may use, within its affinity and container limits."""
    import loky

    return loky.cpu_count()


def follow(parent: int, ending: int = signal.SIGKILL) -> None:
    """Send this process a signal when its parent ends, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), ending)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes started here never get Ctrl-C, even as they import. Their parent does, and ends them."""
    resource_tracker.ensure_running()  # as it starts, it unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def batched(items: Iterable[Item], size: int, size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists that each end with the item that brings them to `size`, and then the rest."""
    batch, gathered = [], 0
    for item in items:
        batch.append(item)
        if (gathered := gathered + size_of(item)) >= size:
            yield batch
            batch, gathered = [], 0
    if batch:
        yield batch


def map_ordered(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """`map(work, items)` over processes. One worker, or one item, stays in this process.

    Workers are fresh interpreters, which is safe beside threads and CUDA, and needs no `__main__` guard.
    """
    items, workers = iter(items), workers or cores()
    first = list(islice(items, workers))
    if len(first) < 2:
        yield from map(work, chain(first, items))
        return
    import loky

    pool = loky.ProcessPoolExecutor(len(first), initializer=follow, initargs=(os.getpid(),), env=ONE_THREAD)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            with _deaf_children():  # a submission starts the workers that are missing
                waiting.append(pool.submit(work, item))
            if len(waiting) > 4 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting[0].result()
            waiting.popleft()
    except loky.process_executor.TerminatedWorkerError as error:
        raise UserError("a worker was killed, perhaps for lack of memory; try fewer workers") from error
    finally:
        pool.shutdown(kill_workers=bool(waiting))


def write_missing(
    write: Callable[[Item, Path], object], parts: Sequence[Item], paths: Sequence[Path],
    label: str, unit: str, size_of: Callable[[Item], int], workers: int | None = None,
) -> None:  # fmt: skip
    """Call `write(part, path)` for each path that does not exist. As it is atomic, a stopped job goes on."""
    missing = [(part, path) for part, path in zip(parts, paths, strict=True) if not path.exists()]
    sizes = [size_of(part) for part, _ in missing]
    with progress(label, unit, sum(sizes)) as advance:
        for _, size in zip(map_ordered(lambda job: write(*job), missing, workers), sizes, strict=True):
            advance(size)
