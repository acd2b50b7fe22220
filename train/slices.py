"""Checkpoint files: one safetensors file a rank, holding its slice of each flattened tensor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..common.arrays import save_tensors
from ..common.errors import UserError
from .checkpoints import Checkpoint, Writer


def snapshot(tensors: dict[str, Tensor], rank: int) -> Writer:
    copies = {name: tensor.detach().to("cpu", copy=True).flatten() for name, tensor in tensors.items()}

    def write(folder: Path) -> list[Path]:
        path = folder / f"rank-{rank:05d}.safetensors"
        save_tensors(path, copies)
        copies.clear()
        return [path]

    return write


class Slices:
    """Reads any part of a tensor, however many ranks wrote it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts: dict[str, list[Any]] = {}

    def foreign(self, cause: str) -> UserError:
        return UserError(f"{self.folder}: {cause:.200}, so it is not a checkpoint of this run's model")

    def read(self, name: str, into: Tensor, start: int = 0, size: int | None = None) -> None:
        """Fill `into` with the whole tensor or, given that one's `size`, with its values from `start` on."""
        flat, offset = into.detach().view(-1), -start
        for part in self.parts.get(name, ()):
            (count,) = part.get_shape()
            first, last = max(offset, 0), min(offset + count, len(flat))
            if first < last:
                flat[first:last] = part[first - offset : last - offset]
            offset += count
        if extra := start + offset - (size or len(flat)):
            raise self.foreign(f"{'has too many' if extra > 0 else 'lacks'} values of {name}")


@contextmanager
def open_slices(checkpoint: Checkpoint) -> Iterator[Slices]:
    with ExitStack() as stack:
        slices = Slices(checkpoint.folder)
        for path in (checkpoint.folder / name for name in sorted(checkpoint.files)):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise UserError(f"{path}: is not a safetensors file: {error}") from None
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                if part.get_dtype() != "F32" or len(part.get_shape()) != 1:
                    raise slices.foreign(f"holds {name} as {part.get_dtype()} {part.get_shape()}")
                slices.parts.setdefault(name, []).append(part)
        yield slices
