"""Megatron-Core's indexed format: tokens in PREFIX.bin, and each document's place in PREFIX.idx."""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ..common.errors import UserError

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
TOKEN_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
TokenType = Literal["uint8", "int8", "int16", "int32", "int64", "uint16"]


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("uint16" if vocab_size <= 2**16 else "int32")


def mapped(path: Path, dtype: np.typing.DTypeLike) -> np.ndarray:
    """A whole file as a read-only array, which opens and slices much faster than np.memmap."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        # A mapping holds a file descriptor, which a study of hundreds of small pools would run out of.
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size > 2**16 else file.read()
    return np.frombuffer(content, dtype, size // np.dtype(dtype).itemsize)


def write_index(path: Path, dtype: np.dtype, starts: np.ndarray, lengths: np.ndarray) -> None:
    """Index documents that begin at these token offsets of the .bin file, which may hold others too."""
    code = next(code for code, name in TOKEN_TYPES.items() if dtype == name)
    with path.open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1))
        file.write(lengths.astype("<i4").data)
        file.write((starts.astype("<i8") * dtype.itemsize).data)
        file.write(np.arange(len(lengths) + 1, dtype="<i8").data)


@dataclass(frozen=True)
class Index:
    """A mapped .idx file. A document is one sequence or, if split into sentences, several in a row."""

    prefix: str | Path
    dtype: np.dtype
    sizes: np.ndarray
    pointers: np.ndarray
    bounds: np.ndarray

    @classmethod
    def open(cls, prefix: str | Path) -> "Index":
        try:
            content, tokens = mapped(Path(f"{prefix}.idx"), np.uint8), Path(f"{prefix}.bin").stat().st_size
        except OSError as error:
            raise UserError(
                f"{error.filename}: {error.strerror}; Megatron data is a .bin and a .idx"
            ) from None
        try:
            magic, version, code, sequences, count = HEADER.unpack_from(content.data)
            if (magic, version) != (MAGIC, 1):
                raise ValueError
            sizes = np.frombuffer(content, "<i4", sequences, HEADER.size)
            pointers = np.frombuffer(content, "<i8", sequences, HEADER.size + 4 * sequences)
            bounds = np.frombuffer(content, "<i8", count, HEADER.size + 12 * sequences)
            if count == 1:  # its builder never ended a document, and Megatron takes each sequence for one
                bounds = np.arange(sequences + 1)
            if (bounds[0], bounds[-1]) != (0, sequences):
                raise ValueError
            index = cls(prefix, np.dtype(TOKEN_TYPES[code]), sizes, pointers, bounds)
        except (struct.error, ValueError, LookupError, OverflowError):
            raise _broken(prefix) from None
        if sequences and int(index.pointers[-1]) + int(index.sizes[-1]) * index.dtype.itemsize > tokens:
            raise UserError(f"{prefix}.bin: is shorter than its .idx says")
        return index

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def documents(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The token offsets and lengths of these documents, less the empty ones."""
        bounds = self.bounds[first : stop + 1]
        if (np.diff(bounds) < 0).any() or bounds[0] < 0 or bounds[-1] > len(self.sizes):
            raise _broken(self.prefix)
        filled = np.diff(bounds) > 0
        heads, tails = bounds[:-1][filled], bounds[1:][filled] - 1
        starts, odd = np.divmod(self.pointers[heads], self.dtype.itemsize)
        lengths = self.pointers[tails] // self.dtype.itemsize + self.sizes[tails] - starts
        if odd.any() or (starts < 0).any() or (lengths < 0).any():
            raise _broken(self.prefix)
        if (lengths >= 2**31 - 1).any():
            raise UserError(f"{self.prefix}.idx: a document may have up to 2**31 tokens")
        return starts[lengths > 0], lengths[lengths > 0]


def _broken(prefix: str | Path) -> UserError:
    return UserError(f"{prefix}.idx: is not a whole Megatron index of integer tokens")
