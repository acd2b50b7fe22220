"""The one reader and writer of record files."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from io import BufferedWriter
from pathlib import Path
from typing import Any, cast

from xopen import xopen

from .errors import UserError
from .files import atomic, expand_home, refuse_device
from .formats import COMPRESSED, RECORD_SUFFIXES, Record, read_file, suffix

__all__ = ["Record", "check_output", "find_files", "read_records", "refuse_empty", "write_records"]

# What a dataset's folder holds beside its records.
ABOUT = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success", re.I)
LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def find_files(source: str | Path) -> list[Path]:
    """The files of a file, folder or glob, sorted. A path that exists is never a glob."""
    path = expand_home(source)
    if path.exists():
        matches = [path]
    else:
        base = next((parent for parent in path.parents if parent.exists()), Path())
        pattern = str(path.relative_to(base))
        matches = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207
        if not matches:
            cause = "matches no file" if glob.has_magic(pattern) else "no such file or folder"
            raise UserError(f"{source}: {cause}")
    files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    data = {file for file in files if not ABOUT.fullmatch(file.name)}
    if data and all(suffix(file) in RECORD_SUFFIXES for file in data):
        files = data
    if not files:
        raise UserError(f"{source}: holds no files")
    return sorted(files)


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(".") and name not in LITTER)

    visited = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = wanted(folders)
        yield from (Path(folder, name) for name in wanted(names))


def read_records(source: str | Path) -> Iterator[Record]:
    """Stream the records of a file, folder or glob. A broken one raises UserError with its place."""
    for path in find_files(source):
        yield from read_file(path)


def refuse_empty(files: Iterable[Path], source: object) -> None:
    if not any(next(read_file(path), None) for path in files):
        raise UserError(f"{source}: holds no records")


def check_output(path: Path) -> None:
    """Refuse a name that JSONL cannot have."""
    refuse_device(path)
    if path.is_dir():
        raise UserError(f"{path}: is a folder; name a file, such as {path / 'out.jsonl'}")
    if suffix(path) in (".parquet", ".csv", ".tsv", ".txt"):
        raise UserError(f"{path}: the output is JSONL, so end its name in .jsonl, .jsonl.gz or .jsonl.zst")


def write_records(path: str | Path, records: Iterable[dict[str, Any]]) -> int:
    """Write JSONL atomically, compressed as the suffix says, and return the number of records."""
    path, count = Path(path), 0
    check_output(path)
    encode = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
    codec = COMPRESSED.get(path.suffix.lower())
    with atomic(path) as scratch, xopen(scratch, "wb", threads=0, format=codec) as file:
        for count, fields in enumerate(records, 1):  # noqa: B007
            file.write(encode(fields).encode(errors="backslashreplace") + b"\n")
        if not count and codec == "zst":  # its frame opens at the first write, which a buffer holds back
            cast(BufferedWriter, file).raw.write(b"")
    return count


def _plain(value: Any) -> Any:
    """NumPy's numbers, and Parquet's dates and decimals."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
