"""Tasks on datatrove's Slurm and Ray executors, waited for, with their progress and errors brought back."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from datatrove.executor import RayPipelineExecutor, SlurmPipelineExecutor
from datatrove.utils.logging import logger

from ..common.errors import UserError, describe
from ..common.files import write_text
from ..common.progress import note
from .executors import ExecutorSettings


class Step:
    """A datatrove pipeline step that does its rank's tasks, and reports through files in `logs`."""

    def __init__(self, work: Callable[[Any], Any], tasks: Sequence[Any], logs: Path) -> None:
        self.work, self.tasks, self.logs = work, tasks, logs

    def __call__(self, data: Any, rank: int, world_size: int) -> None:
        for index in range(rank, len(self.tasks), world_size):
            if (self.logs / "error").exists():
                return
            try:
                self.work(self.tasks[index])
            except (UserError, OSError) as error:
                write_text(self.logs / "error", describe(error))
                return
            with (self.logs / f"{rank}.done").open("a") as done:
                done.write(f"{index}\n")


class Slurm(SlurmPipelineExecutor):
    def launch_merge_stats(self) -> None:
        """There are none, and the job that it would depend on has ended."""

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        """datatrove quotes nothing, which breaks on a path with a space."""
        pickled = self.logging_dir.resolve_paths("executor.pik")
        quoted = {key: value and shlex.quote(str(value)) for key, value in sbatch_args.items()}
        return super().get_launch_file_contents(quoted, run_script.replace(pickled, shlex.quote(pickled)))


def run_on_cluster(
    work: Callable[[Any], Any], tasks: Sequence[Any], workers: int, settings: ExecutorSettings, logs: Path
) -> Iterator[int]:
    """Yield the index of each task as it finishes."""
    logs.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="moemix-", dir=logs)).absolute()
    logger.disable("datatrove")  # in this process alone
    ranks = min(workers, len(tasks))
    common = {
        "pipeline": [Step(work, tasks, logs)], "tasks": ranks,
        "logging_dir": str(logs), "mem_per_cpu_gb": settings.memory_gb,
    }  # fmt: skip
    launch, cancel = _slurm(common, settings, logs.name) if settings.kind == "slurm" else _ray(common)
    note(f"Running {len(tasks)} tasks on {ranks} {settings.kind.title()} workers; logs are in {logs}")
    finished: set[int] = set()
    failures: list[BaseException] = []
    with ThreadPool(1) as thread:  # unlike an executor's, it does not hold up Ctrl-C
        job, over = thread.apply_async(launch, error_callback=failures.append), False
        try:
            while not over:
                job.wait(1)
                over = job.ready()
                done = {
                    int(line) for file in logs.glob("*.done") for line in file.read_text().split("\n")[:-1]
                }
                yield from sorted(done - finished)
                finished |= done
                if (logs / "error").exists():
                    raise UserError((logs / "error").read_text(encoding="utf-8"))
        finally:
            if not over:  # Ctrl-C ends `sbatch --wait` too, but not its job
                cancel()
    if left := len(tasks) - len(finished):
        cause = f" ({failures[0]})" if failures else ""
        raise UserError(
            f"{left} of {len(tasks)} tasks did not finish{cause}; see {logs}, and run again to go on"
        )


def _slurm(common: dict[str, Any], settings: ExecutorSettings, name: str) -> tuple[Callable[[], Any], ...]:
    if not shutil.which("sbatch"):
        raise UserError("the slurm executor needs `sbatch`, which is not on the PATH")
    executor = Slurm(
        **common,
        partition=settings.partition,
        time=settings.time,
        qos=None,
        job_name=name,
        max_array_size=-1,
        sbatch_args={**settings.sbatch, "wait": ""},
        env_command=f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
    )
    return executor.launch_job, lambda: subprocess.run(["scancel", f"--name={name}"], check=False)


def _ray(common: dict[str, Any]) -> tuple[Callable[[], Any], ...]:
    import ray

    # Never start a cluster here: Ray's head contacts outside hosts, even with usage statistics off.
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False)
        except ConnectionError:
            raise UserError(
                "found no Ray cluster; run this on one of its nodes, or set RAY_ADDRESS"
            ) from None
    stop = common["pipeline"][0].logs / "error"
    return RayPipelineExecutor(**common).run, lambda: write_text(stop, "cancelled")
