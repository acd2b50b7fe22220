"""Hub datasets, streamed a file at a time through `datasets`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.files import digest
from ..common.records import Record
from .sources import Source
from .stored import Stored

TIMEOUT = 10


class Pin(Stored):
    """A dataset as this data folder first saw it."""

    dataset: str
    commit: str
    files: int


@dataclass(frozen=True)
class HubPart:
    """One file of a dataset at one commit."""

    name: str
    subset: str | None
    split: str
    commit: str
    index: int
    size = 2**30  # unknown, and worth a worker

    @property
    def key(self) -> str:
        return digest([self.name, self.subset, self.split, self.commit, self.index])

    def records(self) -> Iterator[Record]:
        with hub_errors(f"Hub dataset {self.name}"):
            dataset = _stream(self.name, self.subset, self.split, self.commit)
            for row, fields in enumerate(dataset.shard(dataset.num_shards, self.index), 1):
                yield Record(fields, f"{self.name}, file {self.index + 1}:row {row}")


def pinned(source: Source, folder: Path) -> Pin | None:
    file = _pin_file(source, folder)
    return Pin.read(file, file) if file.exists() else None


def hub_parts(source: Source, folder: Path) -> list[HubPart]:
    name, split = source.source, source.split or "train"
    if not (pin := pinned(source, folder)):
        commit = _commit(name, source.revision)
        with hub_errors(f"Hub dataset {name}"):
            pin = Pin(
                dataset=name, commit=commit, files=_stream(name, source.subset, split, commit).num_shards
            )
        pin.write(_pin_file(source, folder))
    return [HubPart(name, source.subset, split, pin.commit, index) for index in range(pin.files)]


def _pin_file(source: Source, folder: Path) -> Path:
    return folder / "hub" / f"{digest([source.source, source.subset, source.split, source.revision])}.json"


def _commit(name: str, revision: str | None) -> str:
    """Asked once, with no retries, so that a misspelt path fails at once."""
    from huggingface_hub import HfApi

    with hub_errors(f"{name}: no such file or folder, and the Hub gave no such dataset"):
        return str(HfApi().dataset_info(name, revision=revision, timeout=TIMEOUT, expand=["sha"]).sha)


@lru_cache(4)
def _stream(name: str, subset: str | None, split: str, commit: str) -> Any:
    from datasets import load_dataset_builder

    # Without the scheme, a folder of this name in the working directory would be read.
    builder: Any = load_dataset_builder(f"hf://datasets/{name}", subset, revision=commit)
    if commit not in (builder.base_path or ""):  # after any error, it falls back on a copy of any revision
        raise ConnectionError(f"the Hub did not give commit {commit}, and a cached copy may be of another")
    if builder.name == "parquet":  # by default a batch is a whole row group, which fails on one of no rows
        builder.config.batch_size = 1024
    dataset = builder.as_streaming_dataset(split)
    return dataset.decode(False) if dataset.features else dataset  # images and sound are not needed


@contextmanager
def hub_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of every reader and transport are passed on
        raise UserError(f"{subject}: {' '.join(str(error).split())[:500]}") from error
