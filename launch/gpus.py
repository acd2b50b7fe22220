"""Spread a study's runs over the free GPUs of one node."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from ..common import progress
from ..common.errors import Stopped, UserError, reported_errors
from ..common.workers import follow
from ..train.signals import caught_signals
from .runs import Run

BUSY_MIB = 1024


def claim_free_gpus() -> list[str]:
    """The UUIDs of the visible GPUs that nothing uses. The first becomes this process's own."""
    import torch

    if torch.distributed.is_torchelastic_launched() or torch.cuda.device_count() < 2:
        return []
    # Asking torch how much is free would itself take memory on every GPU.
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    busy = {uuid for uuid, used in rows if used.isdigit() and int(used) > BUSY_MIB}
    visible = [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(torch.cuda.device_count())]
    if not (free := [uuid for uuid in visible if uuid not in busy]):
        raise UserError("every GPU is in use; to share one, name it in CUDA_VISIBLE_DEVICES")
    torch.cuda.set_device(visible.index(free[0]))
    return free


def spread(work: Callable[[Run], None], runs: Sequence[Run], gpus: Sequence[str]) -> None:
    """Give each run a process and a GPU of its own. After a failure or a signal, begin no more."""
    waiting, free = list(runs), list(gpus)
    failed: list[str] = []
    running: dict[subprocess.Popen, tuple[Run, str]] = {}
    with caught_signals() as signals:
        while running or (waiting and not failed and not signals):
            while waiting and free and not failed and not signals:
                job = waiting.pop(0), free.pop(0)
                running[_start(work, *job)] = job
            time.sleep(0.1)
            for process, (run, gpu) in list(running.items()):
                if process.poll() is not None:
                    del running[process]
                    free.append(gpu)
                    failed += [f"{run.label} ended with status {process.returncode}"] * bool(
                        process.returncode
                    )
                elif signals:
                    process.terminate()  # it saves first
    if signals:
        raise Stopped("stopped", signals[0])
    if failed:
        raise UserError(", ".join(failed))


def _start(work: Callable[[Run], None], run: Run, gpu: str) -> subprocess.Popen:
    """Not multiprocessing, which runs the caller's script again, and before it can hide the other GPUs."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid())],
        stdin=subprocess.PIPE,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
        start_new_session=True,  # Ctrl-C reaches it from `spread`, as SIGTERM
    )
    assert process.stdin
    with process.stdin:
        pickle.dump((work, run), process.stdin)
    return process


if __name__ == "__main__":
    follow(int(sys.argv[1]), signal.SIGTERM)
    progress.console.is_interactive = False  # several bars cannot share a terminal
    with reported_errors():
        given_work, given_run = pickle.load(sys.stdin.buffer)
        given_work(given_run)
