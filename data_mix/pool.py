"""A pool: a list of tokenized documents, read as one stream through a memory-mapped index."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt
from xxhash import xxh3_64_intdigest

from ..common.files import Unreadable, atomic, check_size, damaged, file_hash, make_once, remove
from .shards import TokenType, mapped, write_index
from .stored import Stored

ENTRY = np.dtype([
    ("shard", "<i4"),
    ("stored", "<i4"),  # tokens in the shard: one less than `length` if Megatron data lacks the eos
    ("start", "<i8"),
    ("length", "<i4"),
    ("bytes", "<i4"),  # of its UTF-8 text; 0 if only its tokens are known
    ("hash", "<u8"),  # of its tokens
])  # fmt: skip
CHUNK = 2**20
MAPPED_SHARDS = 256  # each holds one of the 1,024 file descriptors that a process usually has
CHECKED_DOCUMENTS = 16
LONG_DOCUMENT = 2**14  # tokens; a longer one is hashed for the first of its windows only
HUGE_DOCUMENT = 2**22  # a longer one is too much to read for the sake of a window

Entry = tuple[int, ...]  # a row of ENTRY
Shard = tuple[Path, str]  # a .bin file, and the type of its tokens
_mapped: dict[str, np.ndarray] = {}  # the shards that this process read first


def token_hash(ids: np.ndarray) -> int:
    """A document's `hash`, from its tokens without the eos."""
    return xxh3_64_intdigest(ids.astype("<u4", copy=False).data)


def token_hashes(ids: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    spans = zip(begins.tolist(), ends.tolist(), strict=True)
    return np.array([token_hash(ids[begin:end]) for begin, end in spans], np.uint64)


class _About(Stored):
    name: str
    eos: int
    documents: NonNegativeInt
    tokens: int
    fingerprint: str
    checksum: str  # of entries.bin
    shards: list[tuple[str, TokenType, int]]  # each one's path from here, and the bytes that it must have


class _Views(Stored):
    tokens: dict[str, int]


class Pool:
    """`Pool(folder)` opens a stored pool. It holds no tokens itself, only their places in shards."""

    def __init__(self, folder: Path, made_with: Path | None = None) -> None:
        """`made_with` is the folder to delete if this one is damaged, if several pools are made at once."""
        self.folder = Path(folder)
        about = _About.read(self.folder / "pool.json", made_with)
        self.name, self.domain = about.name, about.name.partition("/")[0]
        self.tokens, self.eos, self.fingerprint = about.tokens, about.eos, about.fingerprint
        self._documents, here = about.documents, self.folder.resolve()
        # Plain strings, as a pool of terabytes has a hundred thousand shards.
        self._paths = [os.path.normpath(f"{here}/{path}") for path, _, _ in about.shards]
        self._types = [np.dtype(dtype) for _, dtype, _ in about.shards]
        self._home, self._checksum, self._entries_sound = made_with or self.folder, about.checksum, False
        self._sound: set[int] = set()  # the long documents that have matched their hashes
        self._check([size for _, _, size in about.shards])

    def _check(self, sizes: list[int]) -> None:
        """Find a cut-off file, and by a few documents' hashes a replaced one, before a run meets it."""
        _mapped.clear()  # a shard may have been made again
        check_size(self.folder / "entries.bin", ENTRY.itemsize * len(self), self._home)
        check_size(self.folder / "offsets.bin", 8 * (len(self) + 1), self._home)
        if self._offsets[-1] != self.tokens:
            raise damaged(self.folder / "offsets.bin", self._home)
        for shard, (path, size) in enumerate(zip(self._paths, sizes, strict=True)):
            if size and not (os.path.isfile(path) and os.path.getsize(path) >= size):  # noqa: PTH113, PTH202
                raise self._damaged(shard)
        for index in np.linspace(0, len(self) - 1, min(len(self), CHECKED_DOCUMENTS), dtype=int).tolist():
            self.document(index)
        self.__dict__ = self.__getstate__()  # a pool that is not read holds no file open

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_entries", "_offsets", "shards")
        }

    def __repr__(self) -> str:
        return f"Pool({self.name}, {len(self)} documents, {self.tokens} tokens)"

    def __len__(self) -> int:
        return self._documents

    @cached_property
    def shards(self) -> list[Shard]:
        return [(Path(path), dtype.name) for path, dtype in zip(self._paths, self._types, strict=True)]

    @cached_property
    def _entries(self) -> np.ndarray:
        return mapped(self.folder / "entries.bin", ENTRY)

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Where each document starts in the stream, and then where the last one ends."""
        return mapped(self.folder / "offsets.bin", "<i8")

    @property
    def entries(self) -> np.ndarray:
        """All of them, checked as a whole. Training cannot wait for that, and checks those that it reads."""
        if not self._entries_sound:
            self._check_entries()
            self._entries_sound = True
        return self._entries

    def _check_entries(self) -> None:
        if file_hash(path := self.folder / "entries.bin") != self._checksum:
            raise damaged(path, self._home)

    def lengths(self) -> np.ndarray:
        return self.entries["length"].astype(np.int64)

    def document(self, index: int) -> np.ndarray:
        """A document's tokens, with its closing eos, as int64."""
        index = range(len(self))[index]
        ((_, entry),) = self._placed(index, index + 1)
        return np.append(self._checked(entry), np.int64(self.eos))

    def read(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A window of the stream as int64, and the offsets in it at which a document starts."""
        if not 0 <= start < start + length <= self.tokens:
            raise IndexError(f"{self.name} has {self.tokens} tokens, so none at {start}..{start + length}")
        first, stop = self._offsets.searchsorted((start + 1, start + length)).tolist()
        window = np.full(length, self.eos, np.int64)
        for index, (offset, entry) in enumerate(self._placed(first - 1, stop), first - 1):
            begin = offset - start
            low, high = max(begin, 0), min(begin + entry[3] - 1, length)
            window[low:high] = self._excerpt(index, entry, low - begin, high - begin)
        begins = self._offsets[first - 1 : stop] - start
        return window, begins[1:] if begins[0] else begins

    def _placed(self, first: int, stop: int) -> Iterable[tuple[int, Entry]]:
        """Documents' offsets and entries, which must agree on their lengths."""
        offsets, entries = self._offsets[first : stop + 1].tolist(), self._entries[first:stop].tolist()
        ends = [offset + entry[3] for offset, entry in zip(offsets, entries, strict=False)]
        if not 0 <= first < stop <= len(self) or ends != offsets[1:]:
            self._check_entries()
            raise damaged(self.folder / "offsets.bin", self._home)
        return zip(offsets, entries, strict=False)

    def _excerpt(self, index: int, entry: Entry, low: int, high: int) -> np.ndarray:
        shard, _, start, length, _, _ = entry
        if length > HUGE_DOCUMENT or index in self._sound:
            return self._stored(shard, start + low, start + high)
        tokens = self._checked(entry)
        if length > LONG_DOCUMENT:
            self._sound.add(index)
        return tokens[low:high]

    def _checked(self, entry: Entry) -> np.ndarray:
        """A document less its eos, which must match its hash."""
        shard, stored, start, length, _, expected = entry
        if stored > length:
            raise damaged(self.folder / "entries.bin", self._home)
        tokens = self._stored(shard, start, start + stored)[: length - 1]
        if token_hash(tokens) != expected:
            raise self._damaged(shard)
        return tokens

    def _stored(self, shard: int, start: int, stop: int) -> np.ndarray:
        if not (0 <= shard < len(self._paths) and 0 <= start <= stop < 2**59):
            raise damaged(self.folder / "entries.bin", self._home)
        path, dtype = self._paths[shard], self._types[shard]
        if (whole := _mapped.get(path)) is None and len(_mapped) < MAPPED_SHARDS:
            whole = _mapped[path] = mapped(Path(path), dtype)
        tokens = _read(path, dtype, start, stop) if whole is None else whole[start:stop]
        if len(tokens) < stop - start:
            raise self._damaged(shard)
        return tokens

    def _damaged(self, shard: int) -> Unreadable:
        self._check_entries()  # the fault may as well lie in these
        path = Path(self._paths[shard])
        if path.is_symlink():  # Megatron data, which is the user's own
            return Unreadable(f"{path.resolve()}: has changed since it was prepared; restore it to go on")
        # The parts of a perturbed pool are made again only with the pool.
        return damaged(path, path.parents[1] if path.parent.name.startswith("part-") else None)

    @classmethod
    def write(
        cls, name: str, eos: int, shards: Sequence[Shard], entries: Iterable[np.ndarray], folder: Path
    ) -> "Pool":
        """Store a pool from chunks of ENTRY. One that is already in the folder is replaced."""
        content, documents, tokens = hashlib.sha256(), 0, 0
        ends = np.zeros(len(shards), np.int64)
        with atomic(folder) as scratch:
            scratch.mkdir()
            with (
                (scratch / "entries.bin").open("wb") as rows,
                (scratch / "offsets.bin").open("wb") as offsets,
            ):
                offsets.write(bytes(8))
                for chunk in entries:
                    rows.write(chunk.tobytes())
                    offsets.write((tokens + chunk["length"].cumsum(dtype="<i8")).data)
                    content.update(chunk["hash"].tobytes())
                    np.maximum.at(ends, chunk["shard"], chunk["start"] + chunk["stored"])
                    documents, tokens = documents + len(chunk), tokens + int(chunk["length"].sum())
            here = folder.resolve()
            files = [
                (os.path.relpath(path, here), dtype, end * np.dtype(dtype).itemsize)
                for (path, dtype), end in zip(shards, ends.tolist(), strict=True)
            ]
            about = {"name": name, "eos": eos, "documents": documents, "tokens": tokens, "shards": files}
            about |= {"fingerprint": content.hexdigest()[:16], "checksum": file_hash(scratch / "entries.bin")}
            _About.model_validate(about).write(scratch / "pool.json")
            remove(folder)
        return cls(folder)

    @classmethod
    def select(cls, name: str, choices: Sequence[tuple["Pool", Any]], folder: Path) -> "Pool":
        """Store some documents of other pools, by index, as a pool in `folder`. No token is copied."""

        def entries() -> Iterator[np.ndarray]:
            shards_before = 0
            for pool, indices in choices:
                for first in range(0, len(indices), CHUNK):
                    chunk = pool.entries[np.asarray(indices[first : first + CHUNK], np.int64)]
                    chunk["shard"] += shards_before
                    yield chunk
                shards_before += len(pool.shards)

        shards = [shard for pool, _ in choices for shard in pool.shards]
        return cls.write(name, choices[0][0].eos, shards, entries(), folder)

    def megatron_prefixes(self) -> dict[Path, int]:
        """Prefixes from which Megatron reads just this pool's documents, with the tokens in each.

        Each is a link to a shard's .bin beside a .idx that leaves out held-out and unselected documents.
        """
        folder = self.folder.absolute() / "megatron"
        make_once(folder, lambda: self._write_views(folder))
        return {folder / name: size for name, size in _Views.read(folder / "views.json").tokens.items()}

    def _write_views(self, folder: Path) -> None:
        tokens: dict[str, int] = {}
        with atomic(folder) as scratch:
            scratch.mkdir()
            for first in range(0, len(self), 8 * CHUNK):
                chunk = self.entries[first : first + 8 * CHUNK]
                chunk = chunk[chunk["shard"].argsort(kind="stable")]
                for rows in np.split(chunk, np.flatnonzero(np.diff(chunk["shard"])) + 1):
                    name, (path, dtype) = f"{len(tokens):06}", self.shards[rows["shard"][0]]
                    (scratch / f"{name}.bin").symlink_to(os.path.relpath(path, scratch.resolve()))
                    write_index(scratch / f"{name}.idx", np.dtype(dtype), rows["start"], rows["stored"])
                    tokens[name] = int(rows["stored"].sum())
            _Views(tokens=tokens).write(scratch / "views.json")


def _read(path: str, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    """Several times faster than a mapping that would be let go before its next use."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.pread(descriptor, (stop - start) * dtype.itemsize, start * dtype.itemsize)
    finally:
        os.close(descriptor)
    return np.frombuffer(content, dtype, len(content) // dtype.itemsize)
