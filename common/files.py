"""Outputs that appear whole or not at all, carry a format version, and have one writer."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from xxhash import xxh3_128

from .errors import UserError

PARTIAL = ".partial-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_LISTED = 10_000  # names searched for leftovers; else filling a folder of shards would take quadratic time


class Unreadable(UserError):
    """A stored file is missing or damaged, as opposed to written by a later version."""


class UnknownHome(UserError, ValueError):
    """As it is a ValueError too, `load_settings` adds its place."""


class _Stored(dict[str, Any]):
    path: Path

    def __missing__(self, key: str) -> NoReturn:
        raise Unreadable(f"{self.path}: is damaged: it lacks {key!r}")


def expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UnknownHome(f"{path}: {Path(path).parts[0]} is no user's home; give the full path") from None


def damaged(path: Path, folder: Path | None = None) -> Unreadable:
    """The error for a file in a folder (by default, its own) that is made again once it is gone."""
    return _advise_deleting(folder or path.parent, f"{path}: is cut off or damaged")


@contextmanager
def mended_by_deleting(path: Path) -> Iterator[None]:
    """For reading what is made again once `path` is gone."""
    try:
        yield
    except Unreadable as error:
        raise _advise_deleting(path, str(error)) from error


def _advise_deleting(path: Path, fault: str) -> Unreadable:
    return Unreadable(f"{fault}; delete {path}, and run the command again")


def check_size(path: Path, size: int, folder: Path | None = None) -> None:
    if not path.exists() or path.stat().st_size != size:
        raise damaged(path, folder)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, at which to make a file or folder that then takes the name `path`.

    The scratch name ends as `path` does, for writers that go by the suffix. A file replaces an
    older one. A folder does not replace one that holds anything.
    """
    refuse_device(path)
    if path.is_dir():
        path = path.resolve()  # neither `..` nor a link can be renamed onto
    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(path)
    scratch = path.with_name(f"{PARTIAL}{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        publish(scratch, path)
    except OSError as error:
        # A failed write names no file, or the scratch one, which is about to go.
        if error.errno in NO_ROOM and (not error.filename or scratch.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        remove(scratch)


@cache
def _machine() -> str:
    """A name for where this process's id means this process: its host, and its container there."""
    namespace = Path("/proc/self/ns/pid")
    return digest([os.uname().nodename, namespace.exists() and namespace.stat().st_ino])[:8]


def _clear_abandoned(path: Path) -> None:
    """Remove what killed writers of `path` left. One on another machine may be alive, so its work stays."""
    start = f"{PARTIAL}{_machine()}-"
    with suppress(OSError), os.scandir(path.parent) as entries:  # tidying up must never fail a write
        for name in [entry.name for entry in islice(entries, MAX_LISTED) if entry.name.startswith(start)]:
            if writer := re.fullmatch(rf"(\d{{1,9}})-\w{{8}}-{re.escape(path.name)}", name[len(start) :]):
                try:
                    os.kill(int(writer[1]), 0)
                except ProcessLookupError:
                    remove(path.with_name(name))


def publish(scratch: Path, path: Path) -> None:
    """Rename once the contents are on disk, so that a power cut cannot leave an empty file."""
    for written in (*scratch.rglob("*"), scratch):
        sync(written)
    scratch.replace(path)
    sync(path.parent)


def sync(path: Path) -> Path:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return path


def open_to_readers(file: Path) -> None:
    """Give a file its folder's permissions. safetensors makes files that only their owner can read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def refuse_overwrite(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Raise UserError if an output is one of the inputs, under any name."""
    existing = [path.stat() for path in outputs if path.exists()]
    for file in inputs:
        if any(os.path.samestat(file.stat(), output) for output in existing):
            raise UserError(f"{file}: is both an input and an output; choose another --out")


def refuse_device(output: Path) -> None:
    """An output takes its name by a rename, which would remove /dev/null and write nothing to a pipe."""
    if output.exists() and not (output.is_file() or output.is_dir()):
        raise UserError(f"{output}: is a pipe or device; name a file")


def refuse_occupied(folder: Path) -> None:
    """Raise UserError unless a new folder can take this name."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: already exists; remove it or choose another folder")
    refuse_current(folder)


def refuse_current(folder: Path) -> None:
    """Replacing it would leave the user's shell in a folder that is gone."""
    if folder.exists() and folder.samefile("."):
        raise UserError(f"{folder}: is the current folder, which cannot be replaced; name a new one")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    stored = {"version": version, "crc": _crc(content), **content}
    write_text(path, json.dumps(stored, indent=1, allow_nan=False) + "\n")


def _crc(content: dict[str, Any]) -> int:
    """Keys are not sorted, as numbers among them come back as text, which sorts otherwise."""
    return zlib.crc32(json.dumps(content).encode())


def read_json(path: Path, version: int, edited_ok: bool = False) -> dict[str, Any]:
    """What `write_json` stored, once checked. Asking for a key that it lacks raises Unreadable."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Unreadable(f"{path}: cannot be read: {error}") from error
    if not isinstance(content, dict) or "version" not in content:
        raise Unreadable(f"{path}: was not written by moemix")
    if (found := content.pop("version")) != version:
        raise UserError(f"{path}: has format version {found}, and this moemix reads version {version}")
    if content.pop("crc", None) != _crc(content) and not edited_ok:
        raise Unreadable(f"{path}: was edited or damaged since it was written")
    stored = _Stored(content)
    stored.path = path
    return stored


def digest(content: Any) -> str:
    """A short, stable name for JSON-like content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the folder's only writer, and clear what a killed one left. The lock dies with the process."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=wait)
    except Timeout:
        raise UserError(f"{folder}: another process is writing here") from None
    with lock:
        clear_partial(folder)
        yield


def clear_partial(folder: Path) -> None:
    """Remove the unfinished outputs in a folder that has no other writer."""
    for leftover in folder.glob(f"{PARTIAL}*"):
        remove(leftover)


def make_once(path: Path, make: Callable[[], object]) -> None:
    """Call `make`, which writes `path` atomically, unless it exists. Other callers wait for the first."""
    if not path.exists():
        with locked(path.parent, wait=True):
            if not path.exists():
                make()
