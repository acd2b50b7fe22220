"""Tokenized samples on disk. A token that is not scored is stored as its complement, ~id."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from ...common.files import atomic, check_size, damaged, digest, file_hash, read_json, write_json
from ...data_mix.tokenizer import encoder_for

VERSION = 1
BATCH = 1024
ARRAYS = {"tokens.bin": "<i4", "bounds.bin": "<i8"}

Exchanges = list[tuple[str, str]]  # prompts and their responses; plain text is a response to ""


def content_hash(files: Iterable[Path]) -> str:
    return digest([file_hash(path) for path in files])


@dataclass(frozen=True)
class Vocabulary:
    file: Path  # a tokenizer.json
    start: list[int]  # the tokens that open a text
    eos: int

    def encode(self, texts: list[str]) -> Iterator[np.ndarray]:
        encoder = encoder_for(self.file)
        ids, bounds = encoder.encode(texts)
        signed = ids.astype("<i4")
        return (signed[first:last] for first, last in pairwise(bounds.tolist()))


class Samples:
    """`counts` holds samples, tokens, scored (tokens), cut and dropped."""

    def __init__(self, folder: Path) -> None:
        about = read_json(folder / "about.json", VERSION)
        self.fingerprint, self.counts = about["fingerprint"], Counter[str](about["counts"])
        self.folder, self._arrays = folder, list[np.ndarray]()
        check_size(folder / "tokens.bin", 4 * (self.counts["tokens"] + len(self)))
        check_size(folder / "bounds.bin", 8 * (len(self) + 1))
        if content_hash(folder / name for name in ARRAYS) != self.fingerprint:
            raise damaged(folder / "tokens.bin")

    def __len__(self) -> int:
        return self.counts["samples"]

    def __getitem__(self, index: int) -> np.ndarray:
        if not self._arrays:  # mapped late, so that ranks can send each other this object
            self._arrays = [np.memmap(self.folder / name, dtype, "r") for name, dtype in ARRAYS.items()]
        tokens, bounds = self._arrays
        return tokens[bounds[index] : bounds[index + 1]]


def write_samples(texts: Iterable[Exchanges], vocabulary: Vocabulary, seq_len: int, folder: Path) -> Samples:
    counts, lengths, texts = Counter[str](), [0], iter(texts)
    with atomic(folder) as scratch:
        scratch.mkdir()
        with (scratch / "tokens.bin").open("wb") as file:
            while batch := list(islice(texts, BATCH)):
                for pairs, tokens in zip(batch, _tokenize(batch, vocabulary), strict=True):
                    for sample in _fitted(tokens, not pairs[0][0], seq_len, counts):
                        file.write(sample.astype("<i4").tobytes())
                        lengths.append(len(sample))
                        counts["scored"] += int(np.count_nonzero(sample[1:] >= 0))
        bounds = np.cumsum(lengths, dtype="<i8")
        (scratch / "bounds.bin").write_bytes(bounds.tobytes())
        fingerprint = content_hash(scratch / name for name in ARRAYS)
        counts.update(samples=len(bounds) - 1, tokens=int(bounds[-1]) - len(bounds) + 1)
        write_json(scratch / "about.json", {"fingerprint": fingerprint, "counts": counts}, VERSION)
    return Samples(folder)


def _tokenize(batch: list[Exchanges], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """As in evaluation, a token that spans the end of a prompt goes with the response."""
    texts = [text for pairs in batch for prompt, response in pairs for text in (prompt, prompt + response)]
    encoded = vocabulary.encode(texts)
    start, eos = ~np.array(vocabulary.start, "<i4"), np.array([vocabulary.eos], "<i4")
    for pairs in batch:
        parts = [start]
        for _ in pairs:
            prompt, whole = next(encoded), next(encoded)
            differing = np.flatnonzero(prompt[: len(whole)] != whole[: len(prompt)])
            split = differing[0] if len(differing) else len(prompt)
            parts += [~whole[:split], whole[split:], eos]
        yield np.concatenate(parts)


def _fitted(tokens: np.ndarray, plain: bool, seq_len: int, counts: Counter[str]) -> list[np.ndarray]:
    """Plain text is cut into windows. A conversation loses its end, and gets no eos that it did not have."""
    if len(tokens) <= seq_len + 1:
        return [tokens]
    if plain:
        counts["cut"] += 1
        return [tokens[first : first + seq_len + 1] for first in range(0, len(tokens) - 1, seq_len)]
    scored = np.flatnonzero(tokens[: seq_len + 1] >= 0)
    counts["cut" if len(scored) else "dropped"] += 1
    return [tokens[: scored[-1] + 1]] if len(scored) else []
