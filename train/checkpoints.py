"""A run's checkpoints: written in the background, named only when whole, and checked before use."""

import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError
from pydantic.dataclasses import dataclass

from ..common.errors import UserError
from ..common.files import PARTIAL, Unreadable, clear_partial, publish, read_json, sync, write_json
from ..common.progress import note
from .record import saved_steps
from .world import ALONE, World

VERSION = 1
MANIFEST = "checkpoint.json"

Writer = Callable[[Path], list[Path]]  # writes one rank's files into a folder, and lists them
RankFile = Annotated[str, Field(pattern=r"^rank-[0-9]{5}\.safetensors$")]  # so never a path


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    samples: dict[str, Annotated[int, Field(ge=0, lt=2**63)]]  # consumed so far, by pool
    files: dict[RankFile, int]  # each file's CRC-32

    @property
    def run_folder(self) -> Path:
        return self.folder.parent.parent

    @classmethod
    def open(cls, folder: Path, world: World = ALONE) -> "Checkpoint":
        """Raises `Unreadable` if any file is missing or changed. The ranks share the checking."""
        try:
            found = cls(folder, **read_json(folder / MANIFEST, VERSION))
        except (TypeError, ValidationError):
            found = None
        if not found or not found.files or folder.name != _name(found.step):
            raise Unreadable(f"{folder / MANIFEST}: is not this checkpoint's manifest")

        def verify() -> None:
            for name in sorted(found.files)[world.rank :: world.size]:
                path = folder / name
                if not path.is_file() or _checksum(path) != found.files[name]:
                    raise Unreadable(f"{path}: is damaged or missing")

        world.each(verify)
        return found


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


class Checkpoints:
    def __init__(self, run_folder: Path, world: World = ALONE) -> None:
        self.folder = run_folder / "checkpoints"
        self.world = world
        self._writing: Future[Checkpoint] | None = None

    def path(self, step: int) -> Path:
        return self.folder / _name(step)

    def newest(self) -> Checkpoint | None:
        """The last whole checkpoint. Damaged ones are named and set aside, never deleted."""
        self.world.once(lambda: clear_partial(self.folder))
        while steps := self.world.once(lambda: saved_steps(self.folder.parent)):
            try:
                return Checkpoint.open(self.path(steps[-1]), self.world)
            except Unreadable as damage:
                note(f"{damage}. Going back to the checkpoint before it.")
                self.world.once(lambda: self._rename(steps[-1], f"damaged-{time.time_ns()}-"))
        return None

    def save(self, step: int, samples: dict[str, int], snapshot: Callable[[], Writer], keep: int) -> None:
        """Take the snapshot now, and write it while training goes on."""
        self.wait()
        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(self._write, step, samples, snapshot(), keep)
        thread.shutdown(wait=False)

    def wait(self) -> Checkpoint | None:
        """The checkpoint that was being written, once it is whole."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else None

    def has_failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def _write(self, step: int, samples: dict[str, int], writer: Writer, keep: int) -> Checkpoint:
        world = self.world.in_background()
        scratch = self.folder / f"{PARTIAL}{step}"

        def write() -> dict[str, int]:
            scratch.mkdir(parents=True, exist_ok=True)
            return {path.name: _checksum(sync(path)) for path in writer(scratch)}

        def commit() -> None:
            write_json(scratch / MANIFEST, {"step": step, "samples": samples, "files": files}, VERSION)
            publish(scratch, self.path(step))
            for old in saved_steps(self.folder.parent)[:-keep] if keep else ():
                self._rename(old, PARTIAL)  # first, so that a kill leaves no half under a good name

        try:
            files = {name: checksum for part in world.each(write) for name, checksum in part.items()}
            world.once(commit)
            return Checkpoint(self.path(step), step, samples, files)
        except OSError as error:
            raise UserError(
                f"{self.path(step)}: cannot be saved: {error}. Earlier checkpoints are kept"
            ) from error
        finally:
            world.once(lambda: clear_partial(self.folder))

    def _rename(self, step: int, prefix: str) -> None:
        self.path(step).rename(self.folder / f"{prefix}{_name(step)}")
