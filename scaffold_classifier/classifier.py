"""A trained classifier: a standard fastText file, with its feature settings beside it."""

import hashlib
import json
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from ..common.errors import UserError, require
from ..common.files import Unreadable, read_json
from ..common.records import find_files, refuse_empty
from ..common.workers import batched
from . import structure
from .settings import Features

VERSION = 1
MODEL, ABOUT = "model.bin", "classifier.json"
POSITIVE, NEGATIVE = "__label__positive", "__label__negative"
END = "</s>"  # fastText closes every line with this word
BATCH_CHARACTERS = 2**20
# Of a fastText file: magic number, version, dim, wordNgrams, loss, model, bucket, maxn, and the dictionary's
# entries, words, labels and pruned words.
HEADER = struct.Struct("<3i16x4i4xi12x3i8xq")

T = TypeVar("T")


def feature_lines(texts: Sequence[str], features: Features) -> Iterator[str]:
    """Each text as the one line that fastText reads, with nothing in it that fastText would obey."""
    if features == "structure":
        return structure.lines(texts)
    return (
        text.replace("\n", " ").replace(END, f"\\{END}").replace("__label__", "\\__label__") for text in texts
    )


def input_files(sources: Sequence[str | Path]) -> list[Path]:
    """The files of some files, folders or globs, which must hold a record."""
    files = [file for source in sources for file in find_files(source)]
    refuse_empty(files, ", ".join(map(str, sources)))
    return files


def batches(items: Iterable[T], text: Callable[[T], str] = str) -> Iterator[list[T]]:
    """Lists of items that hold about BATCH_CHARACTERS of text."""
    return batched(items, BATCH_CHARACTERS, lambda item: len(text(item)) + 256)  # even an empty one costs


def is_whole(model: bytes) -> bool:
    """Whether this is all of a fastText file with two labels, softmax, whole words and sane weights.

    fastText ignores a failed write and trusts what it reads: a cut or altered file takes all memory,
    or makes it write out of bounds.
    """
    if len(model) < HEADER.size:
        return False
    magic, version, dim, *recipe, entries, words, labels, pruned = HEADER.unpack_from(model)
    if (magic, version, *recipe, entries, labels, pruned) != (793712314, 12, 1, 3, 3, 0, 0, words + 2, 2, -1):
        return False
    entry = rb"(?:[^\0]++\0.{8}%c){%d}+"  # a word, its count, and whether it is a label
    dictionary = re.compile(entry % (0, max(words, 0)) + entry % (1, 2), re.DOTALL).match(model, HEADER.size)
    if not dictionary or min(words, dim) < 1:
        return False
    end = dictionary.end()
    for rows in (words, labels):
        shape = struct.pack("<?2q", False, rows, dim)  # not quantized
        start, end = end + len(shape), end + len(shape) + 4 * rows * dim
        if end > len(model) or not model.endswith(shape, 0, start):
            return False
        if not abs(np.frombuffer(model, "<f4", rows * dim, start)).max() < 1e9:  # NaN fails too
            return False
    return end == len(model)


class Scorer:
    """The probability that fastText gives the positive label, in float64, so that high scores do not tie."""

    def __init__(self, model: Any, features: Features) -> None:
        self.model, self.features = model, features
        output = model.get_output_matrix().astype(np.float64)
        self._direction = output[model.labels.index(POSITIVE)] - output[model.labels.index(NEGATIVE)]

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each feature's log-odds. A text's are the mean over its known features and END."""
        weights = self.model.get_input_matrix() @ self._direction
        return dict(zip(self.model.get_words(on_unicode_error="replace"), weights.tolist(), strict=True))

    @cached_property
    def _table(self) -> np.ndarray:
        return structure.weight_table({word: weight for word, weight in self.weights.items() if word != END})

    def score(self, texts: Iterable[str]) -> np.ndarray:
        log_odds = np.concatenate([np.empty(0), *map(self._log_odds, batches(texts))])
        return np.exp(-np.logaddexp(0, -log_odds))

    def _log_odds(self, texts: Sequence[str]) -> np.ndarray:
        if self.features == "structure":
            totals = structure.totals(texts, self._table)
            return (totals.real + self.weights[END]) / (totals.imag + 1)
        vectors = np.array([self.model.get_sentence_vector(line) for line in feature_lines(texts, "plain")])
        return (vectors * self._direction).sum(axis=1)  # a matrix product's last digit depends on the batch


class _Point(BaseModel):
    tau: float
    accuracy: float
    precision: float | None
    recall: float


class _Validation(BaseModel):
    tau: float
    curve: list[_Point]


class _About(BaseModel):
    """What scoring and the audit read of ABOUT."""

    features: Features
    sha256: str
    validation: _Validation


class Classifier:
    """`Classifier(folder).score(texts)` gives a score from 0 to 1 for each text."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        for name in (ABOUT, MODEL):
            if not (self.folder / name).is_file():
                raise UserError(f"{folder}: has no {name}; give a folder written by `moemix scaffold train`")
        self.about = read_json(self.folder / ABOUT, VERSION)
        try:
            self.features = _About.model_validate_json(json.dumps(self.about), strict=True).features
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise UserError(f"{self.folder / ABOUT}: {place}: {fault['msg']}") from None
        self.identity = f"{self.features} {self.about['sha256']}"

    @property
    def scorer(self) -> Scorer:
        return _load(self.folder / MODEL, self.about["sha256"], self.features)

    def score(self, texts: Iterable[str]) -> np.ndarray:
        return self.scorer.score(texts)


@lru_cache(1)
def _load(path: Path, sha256: str, features: Features) -> Scorer:
    require("scaffold", "fasttext")
    import fasttext

    if hashlib.sha256(content := path.read_bytes()).hexdigest() == sha256 and is_whole(content):
        with suppress(ValueError, LookupError):  # other labels, or other words
            scorer = Scorer(fasttext.load_model(str(path)), features)
            scorer.score([""])  # which looks up every feature
            # Other features would give nonsense silently. Only `structure` training zeroes END.
            if scorer.model[END].any() == (features == "plain"):
                return scorer
    raise Unreadable(f"{path}: is damaged, or is not the {features} model that {ABOUT} describes")
