"""Exact and near duplicates, by sorting keys on disk. Of documents that share a key, the first stays.

A document has one key for its text and one for each MinHash band. Matches are not chained, so a
document goes only if it resembles an earlier one itself.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from ...common.arrays import save_array
from ...common.files import atomic
from ...common.formats import naming
from ...common.overlap import distinct, mix, ngram_hashes, word_hashes
from ...common.workers import batched
from .documents import Document

SHINGLE, BANDS, ROWS = 5, 9, 13  # a pair matches with chance 1 - (1 - J^13)^9: 1% at J = 0.6, 93% at 0.9
MIN_SHINGLES = 20  # shorter texts may differ in their symbols alone
HELD_KEYS = 2**21  # that are sorted at once, in about 250 MB
MAX_SLICES = 64  # each opens every batch's keys, so more would grow as the square of the corpus
BLOCK = 1024  # shingles hashed at once, to stay in the processor's cache
ROW_BITS = 32  # a document's number is its batch, then its row
# datatrove's hash functions, (a * x + b) % (2**61 - 1). Without the top 3 bits in place of the remainder,
# the same shingle comes out least, several times faster.
_FACTORS, _TERMS = (
    draw.randint(least, 2**61 - 1, (BANDS * ROWS, 1), np.uint64) << np.uint64(3)
    for draw in [np.random.RandomState(1)]
    for least in (1, 0)
)


def keys_of(document: Document, near: bool) -> np.ndarray:
    """The exact key, which is even, and the keys of the bands, which are odd."""
    exact = np.array([xxh3_64_intdigest(document.encoded.strip()) & ~1], np.uint64)
    if not near:
        return exact
    # Without comments, or files that share a long licence would look alike.
    program = document.program if document.domain == "code" else None
    shingles = distinct(ngram_hashes(word_hashes(program.code) if program else document.words, SHINGLE))
    if len(shingles) < MIN_SHINGLES:
        return exact
    bands = signature(mix(shingles)).reshape(BANDS, ROWS)
    return np.append(exact, mix(bands).sum(1) | np.uint64(1))


def signature(shingles: np.ndarray) -> np.ndarray:
    """The least value of each hash function."""
    least = []
    for at in range(0, len(shingles), BLOCK):
        values = _FACTORS * shingles[at : at + BLOCK]
        values += _TERMS
        least.append(values.min(1))
    return np.minimum.reduce(least)


def save_keys(path: Path, keys: np.ndarray, counts: np.ndarray) -> None:
    """Store a batch's keys in order, each beside its row. `counts` is the number of keys in each row."""
    save_array(path, _sorted(np.stack([keys, np.arange(len(counts), dtype=np.uint64).repeat(counts)], 1)))


def count_slices(key_files: Sequence[Path]) -> int:
    return min(_count_keys(key_files) // HELD_KEYS + 1, MAX_SLICES)


def _count_keys(key_files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in key_files) // 16


def match_slice(key_files: Sequence[Path], match_files: Sequence[Path], index: int) -> None:
    """For one range of keys, store each later document, in order, beside the first and the key's parity."""
    out, slices = match_files[index], len(match_files)
    low, high = (index << 64) // slices, ((index + 1) << 64) // slices
    heaps = _count_keys(key_files) // slices // HELD_KEYS + 1

    def matches() -> Iterator[np.ndarray]:
        numbered = (
            _between(file, low, high) | np.array([0, batch << ROW_BITS], np.uint64)
            for batch, file in enumerate(key_files)
        )
        for table in _sort_on_disk(numbered, 2, low, high, heaps, out.parent):
            keys, documents = table.T
            later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
            first = documents[keys.searchsorted(keys[later])]
            yield np.stack([documents[later], first, keys[later] & np.uint64(1)], 1)

    with atomic(out) as scratch, scratch.open("wb") as file:
        header = {"descr": "<u8", "fortran_order": False, "shape": (0, 3)}
        np.lib.format.write_array_header_1_0(file, header)  # it leaves room for any number of rows
        tables = _sort_on_disk(matches(), 3, 0, len(key_files) << ROW_BITS, heaps, out.parent)
        rows = sum(file.write(table.tobytes()) for table in tables) // 24
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, 3)})


def duplicates_in(batch: int, match_files: Sequence[Path]) -> np.ndarray:
    """Three rows: each duplicate's row in the batch, the number of its original, and 1 if it is only near."""
    low, high = batch << ROW_BITS, (batch + 1) << ROW_BITS
    found = np.concatenate([_between(file, low, high) for file in match_files]).T
    found[0] -= np.uint64(low)
    found = found[:, np.lexsort((found[1], found[2], found[0]))]
    return found[:, np.unique(found[0], return_index=True)[1]]


def _sorted(table: np.ndarray) -> np.ndarray:
    return table[table[:, 0].argsort(kind="stable")]


def _between(file: Path, low: int, high: int) -> np.ndarray:
    """The rows of a stored, sorted table that begin with a number in low..high."""
    with naming(file):
        column = (table := np.load(file, mmap_mode="r"))[:, 0]
    return np.array(
        table[column.searchsorted(np.uint64(low)) : column.searchsorted(np.uint64(high - 1), "right")]
    )


def _sort_on_disk(
    tables: Iterable[np.ndarray], width: int, low: int, high: int, heaps: int, folder: Path
) -> Iterator[np.ndarray]:
    """The rows, which begin with numbers in low..high, in stable order and a heap at a time."""
    edges = np.array([low + (high - low) * heap // heaps for heap in range(1, heaps)], np.uint64)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(heaps)]
        for some in batched(tables, HELD_KEYS // 16, len):
            table = _sorted(np.concatenate(some))
            for file, rows in zip(files, np.split(table, table[:, 0].searchsorted(edges)), strict=True):
                file.write(rows.tobytes())
        for file in files:
            file.seek(0)
            yield _sorted(np.frombuffer(file.read(), np.uint64).reshape(-1, width))
