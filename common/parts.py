"""Files cut into parts that can be read on their own, for parallel and resumable work."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from xopen import xopen

from .errors import UserError
from .files import digest
from .formats import (
    Record,
    byte_lines,
    is_compressed,
    layout,
    naming,
    open_bytes,
    read_file,
    read_jsonl,
    read_parquet,
)
from .progress import progress
from .tables import MAX_RECORD
from .threads import ordered_map
from .workers import batched

PART_BYTES = 32 * 2**20
CHUNK = 2**20
PROBES = 8
Item = TypeVar("Item")
_paused = threading.local()


class Stamp(NamedTuple):
    path: str
    size: int
    inode: int  # a renamed folder, or a link that is turned elsewhere, changes no file's times
    modified: int
    changed: int


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does, even if its size and modification time are kept."""
    with naming(path):
        status = path.stat()
    # A second write in the same tick of the file system's clock would not show, so let that tick pass.
    tick = 0.01 if status.st_ctime_ns % 10**9 else 2
    if 0 <= (age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    return Stamp(str(path.absolute()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Part:
    """Some whole files, or a span of one: row groups of Parquet, or else bytes of its content."""

    files: tuple[Path, ...]
    stamps: tuple[Stamp, ...]
    size: int  # bytes on disk, for progress
    span: tuple[int, int | None] | None = None

    @cached_property
    def key(self) -> str:
        """Changes with the content, so work stored under it is never stale."""
        return digest([self.stamps, self.span])

    @property
    def order(self) -> tuple[Path, int]:
        """Sort by this to read each file forwards."""
        return self.files[0], self.span[0] if self.span else 0

    def records(self) -> Iterator[Record]:
        if self.span is None:
            for path in self.files:
                yield from read_file(path)
        else:
            yield from _read_span(self.files[0], *self.span)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """Call this after reading the files, and before storing what was made of them."""
        for path, before in zip(self.files, self.stamps, strict=True):
            if stamp(path)._replace(inode=before.inode) != before:  # nodes may number inodes differently
                raise UserError(f"{path}: changed while it was being read; run again")


def gather_files(stamped: Iterable[tuple[Path, Stamp]], size: int) -> Iterator[Part]:
    """Parts of whole files, of about `size` bytes on disk."""
    for batch in batched(stamped, size, lambda file: file[1].size):
        files, stamps = zip(*batch, strict=True)
        yield Part(files, stamps, sum(state.size for state in stamps))


def split_files(files: Iterable[Path], part_bytes: int = PART_BYTES) -> list[Part]:
    """Parts of about `part_bytes` of text. Read in turn, they give each record once and in order."""
    parts: list[Part] = []
    for small, group in groupby(_probed(list(files), part_bytes), lambda f: f[1].size < part_bytes / 32):
        if small:
            parts += gather_files(((path, state) for path, state, _ in group), -(-part_bytes // 2))
            continue
        for path, state, starts in group:
            spans = zip(starts, [*starts[1:], None], strict=True) if starts[1:] else [None]
            parts += (Part((path,), (state,), state.size // len(starts), span) for span in spans)
    return parts


def _probed(files: list[Path], part_bytes: int) -> Iterator[tuple[Path, Stamp, list[int]]]:
    """Each file's stamp and the starts of its parts. Threads wait for the storage side by side."""

    def probe(path: Path) -> tuple[Path, Stamp, list[int]]:
        size = (state := stamp(path)).size
        # Huge files get larger parts, so that a corpus of terabytes has a workable number of them.
        return path, state, _starts(path, size, max(part_bytes, min(size // 16, 8 * part_bytes)))

    groups = batched(files, 32, lambda _: 1)
    with progress("Finding parts", "files", len(files)) as advance:
        for found in ordered_map(lambda some: [*map(probe, some)], groups, PROBES, 4):
            advance(len(found))
            yield from found


def _starts(path: Path, size: int, part_bytes: int) -> list[int]:
    if size < part_bytes / 8:
        return [0]
    if layout(path)[0] != "parquet":
        # An estimate is enough: the last span is open, and a span past the end is empty.
        with naming(path), path.open("rb") as raw, xopen(raw, "rb", threads=0) as file:
            expanded = size * len(file.read(4 * CHUNK)) // raw.tell()
        return list(range(0, max(expanded - part_bytes // 2, 1), part_bytes))
    from pyarrow.parquet import read_metadata

    with naming(path), open_bytes(path) as file:
        metadata = read_metadata(file)
    starts, gathered = [0], 0
    for group in range(metadata.num_row_groups):
        if gathered >= part_bytes:
            starts.append(group)
            gathered = 0
        gathered += metadata.row_group(group).total_byte_size
    return starts


def _read_span(path: Path, start: int, stop: int | None) -> Iterator[Record]:
    kind, _ = layout(path)
    if kind == "parquet":
        yield from read_parquet(path, start, stop)
    elif kind != "jsonl":
        yield from (record for _, record in _resume(path, start, stop, _sized_records))
    else:
        with naming(path), open_bytes(path) as file:
            if not is_compressed(file):
                yield from _seek_lines(path, file, start, stop)
            elif first := next(lines := _resume(path, start, stop, _sized_lines), None):
                texts = (line for _, line in chain([first], lines))
                yield from read_jsonl(texts, lambda line: f"{path}:{first[0] + line}")


def _seek_lines(path: Path, file: IO[bytes], start: int, stop: int | None) -> Iterator[Record]:
    """The records of uncompressed JSONL that begin in start..stop."""

    @cache  # counted only if a place is asked for, since it reads all that comes before
    def lines_before() -> int:
        state = stamp(path)
        was, reached, count = getattr(_paused, "counted", (None, 0, 0))
        if was != state or reached > first:  # else go on from this worker's last part
            reached = count = 0
        with path.open("rb") as again:
            again.seek(reached)
            count += sum(
                again.read(min(CHUNK, first - at)).count(b"\n") for at in range(reached, first, CHUNK)
            )
        _paused.counted = state, first, count
        return count

    def lines() -> Iterator[bytes]:
        position = first
        for line in byte_lines(file):
            if stop is not None and position >= stop:
                return
            position += len(line)
            yield line

    if start:
        file.seek(start - 1)
        file.readline(MAX_RECORD + 1)
    first = file.tell()
    return read_jsonl(lines(), lambda line: f"{path}:{lines_before() + line}")


def _sized_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with open_bytes(path) as file:
        yield from ((len(line), line) for line in byte_lines(file))


def _sized_records(path: Path) -> Iterator[tuple[int, Record]]:
    for record in read_file(path):
        yield 1 + sum(len(str(value).encode(errors="replace")) for value in record.fields.values()), record


def _resume(
    path: Path, start: int, stop: int | None, sized: Callable[[Path], Iterator[tuple[int, Item]]]
) -> Iterator[tuple[int, Item]]:
    """The items that begin in start..stop, each with its index, of a file that is read from its start.

    The file stays open after them, so a worker whose next part lies further on reads it only once.
    """
    state = stamp(path)
    was, reached, position, items = _paused.__dict__.pop("reader", (None, 0, 0, None))
    if was != state or reached > start:
        position, items = 0, enumerate(sized(path))
    while (stop is None or position < stop) and (following := next(items, None)):
        index, (size, item) = following
        if position >= start:
            yield index, item
        position += size
    if stop is not None:
        _paused.reader = state, stop, position, items
