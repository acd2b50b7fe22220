"""Run Python that nobody has read, confined by Landlock, seccomp and resource limits."""

import hashlib
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .errors import UserError, require
from .sandbox_rules import package_folders, readable_paths, system_call_filter
from .threads import ordered_map
from .workers import cores

# These take far longer to import than a case takes to run, so a worker imports them once. But a
# large process is slow to fork, so cases that need none of them, or numpy alone, have other workers.
SLOW_IMPORTS = {name: name for name in ("networkx", "nltk", "numpy", "pandas", "sklearn", "sympy")}
SLOW_IMPORTS |= {"matplotlib": "matplotlib.pyplot", "scipy": "scipy.stats"}
IMPORT = re.compile(rf"^[ \t]*(?:from +|import +(?:[\w. ]++, *+)*?)({'|'.join(SLOW_IMPORTS)})\b", re.M)
REFUSAL = "generated code is not run here, because it cannot be confined"
NEEDS = "The sandbox needs Linux 5.13 or later, with Landlock enabled, and libseccomp"


@dataclass(frozen=True)
class Check:
    """Code with its own assertions, as in HumanEval and MBPP. It is `ok` only if it runs to its end."""

    code: str


@dataclass(frozen=True)
class Program:
    """A script run as `__main__`, which reads `stdin` and prints. It is `ok` if it exits with status 0."""

    code: str
    stdin: str = ""


@dataclass(frozen=True)
class Call:
    """A call with JSON values. `function` is a name, or an expression such as `Solution().solve`."""

    code: str
    function: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


Case = Check | Program | Call


@dataclass(frozen=True)
class Outcome:
    # ok, error, exit, crash, missing package, not json; or a limit: timeout, memory, output, disk, threads
    status: str
    value: Any = None  # what a Call returned, as JSON reads it
    stdout: str = ""  # what a Program printed
    error: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class Limits:
    """For each case. Sizes are in bytes."""

    seconds: float = 5.0
    memory: int = 2**30
    output: int = 2**24  # each of: what is printed, the returned value, and any one file
    disk: int = 2**26


class Sandbox(AbstractContextManager["Sandbox"]):
    """Runs each case in a new process, `workers` at a time (default: one a core). Threads may share it.

    `hash_seed` fixes the order of sets of strings and, with the case, its random numbers.
    Raises UserError where code cannot be confined.
    """

    def __init__(self, limits: Limits | None = None, workers: int | None = None, hash_seed: int = 0) -> None:
        if sys.platform != "linux":
            raise UserError(f"{REFUSAL}. {NEEDS}")
        require("sandbox", "landlock", "pyseccomp")
        try:
            program = system_call_filter()
        except (OSError, RuntimeError) as error:
            raise UserError(f"{REFUSAL}: {error}. {NEEDS}") from error
        self.workers = workers or cores()
        self._hash_seed = hash_seed
        self._setup = {
            "limits": asdict(limits or Limits()),
            "filter": program.hex(),
            "readable": readable_paths(),
            "packages": package_folders(),
        }
        self._started: list[_Worker] = []
        self._closed = False
        self._free: queue.LifoQueue[dict[str, _Worker]] = queue.LifoQueue()
        for _ in range(self.workers):
            self._free.put({})
        try:
            if not (trial := self.run(Check(""))).ok:
                raise UserError(f"{REFUSAL}: {trial.error}. {NEEDS}")
        except BaseException:
            self.close()
            raise

    def run(self, case: Case) -> Outcome:
        preload = sorted({SLOW_IMPORTS[name] for name in IMPORT.findall(case.code)})
        size = "large" if set(preload) - {"numpy"} else "numpy" if preload else "small"
        seed = hashlib.sha256(json.dumps([self._hash_seed, vars(case)]).encode()).hexdigest()
        request = json.dumps(vars(case) | {"preload": preload, "seed": seed})
        slot = self._free.get()
        try:
            if self._closed:
                raise RuntimeError("the sandbox is closed")
            if size not in slot:
                slot[size] = _Worker(self._setup, self._hash_seed)
                self._started.append(slot[size])
            reply = slot[size].ask(request)
        finally:
            self._free.put(slot)
        if reply["status"] != "ok":
            return Outcome(reply["status"], stdout=reply["stdout"], error=reply["text"])
        try:
            return Outcome("ok", json.loads(reply["text"]), reply["stdout"])
        except (ValueError, RecursionError):
            return Outcome("not json", error="the value is too deep, or a number in it is too long")

    def map(self, cases: Iterable[Case]) -> Iterator[Outcome]:
        """The outcomes, in order. `cases` is read as it is needed."""
        return ordered_map(self.run, cases, self.workers, ahead=1024)

    def close(self) -> None:
        """End every process, running or not, and remove the scratch folders."""
        self._closed = True
        while self._started:
            self._started.pop().stop()

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker:
    """The caller's end of sandbox_worker.py, which also ends by itself if the caller dies."""

    def __init__(self, setup: dict[str, Any], hash_seed: int) -> None:
        self.scratch = tempfile.mkdtemp(prefix="moemix-sandbox-")
        environment = {"HOME": self.scratch, "TMPDIR": self.scratch, "PYTHONHASHSEED": str(hash_seed)}
        environment |= {"TZ": "UTC", "LC_ALL": "C.UTF-8", "PYTHONUTF8": "1"}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")
        environment |= {"MPLCONFIGDIR": self.scratch, "ARROW_DEFAULT_MEMORY_POOL": "system"}  # reserves less
        if libraries := os.environ.get("LD_LIBRARY_PATH"):  # a cluster's Python may not start without it
            environment["LD_LIBRARY_PATH"] = libraries
        self.process = subprocess.Popen(
            [sys.executable, "-BPS", str(Path(__file__).with_name("sandbox_worker.py"))],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            cwd=self.scratch, env=environment, process_group=0, text=True,
        )  # fmt: skip
        self.unsent = json.dumps(setup) + "\n"

    def ask(self, request: str) -> dict[str, str]:
        assert self.process.stdin and self.process.stdout and self.process.stderr
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{self.unsent}{request}\n")
            self.process.stdin.flush()
        self.unsent = ""
        if line := self.process.stdout.readline():
            return json.loads(line)
        cause = " ".join(self.process.stderr.read().splitlines()[-2:]).strip() or "it was killed"
        raise UserError(f"the sandbox stopped, and runs no more code: {cause}. {NEEDS}")

    def stop(self) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process:
            self.process.terminate()
            self.process.stdin.close()  # Python misses a signal that comes just before a blocking read
            self.process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)
