"""Array and tensor files, for which a full disk raises OSError, and damage Unreadable."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from .files import Unreadable, open_to_readers

if TYPE_CHECKING:
    from torch import Tensor


def save_array(path: Path, array: np.ndarray) -> None:
    """Write a .npy file. Given a real file, NumPy would write through C and miss an error on closing it."""
    with path.open("wb") as file:
        np.save(SimpleNamespace(write=file.write), array)


@contextmanager
def open_arrays(path: Path, if_damaged: Unreadable) -> Iterator[Mapping[str, np.ndarray]]:
    """A .npz file's arrays. Each is checked against its CRC as it is read."""
    try:
        with path.open("rb") as stored, np.load(stored) as arrays:
            yield arrays
    except Exception:  # zipfile and NumPy raise a dozen kinds, by where the damage lies
        raise if_damaged from None


@contextmanager
def safetensors_errors() -> Iterator[None]:
    """Turn a failed write by safetensors into the OSError behind it."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(str(error)) from error


def save_tensors(path: Path, tensors: dict[str, "Tensor"], metadata: dict[str, str] | None = None) -> None:
    from safetensors.torch import save_file

    with safetensors_errors():
        save_file(tensors, path, metadata)
    open_to_readers(path)
