"""Hashed word n-grams, and which benchmark items a text repeats."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

NGRAM = 8
MIN_SHARE = 0.5
_BREAK, _LETTER, _WORD = 0, 1, 2
# Scripts that put no spaces between words: Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = ((0xE00, 0x10A0), (0x1780, 0x1800), (0x3040, 0xA000), (0xF900, 0xFB00))
_TABLE = 0x20000  # what lies beyond is nearly all Han


@cache
def _kinds() -> np.ndarray:
    letters = [unicodedata.category(chr(point))[0] in "LMN" for point in range(_TABLE)]
    kinds = np.array([*letters, _WORD], np.uint8)
    for start, end in _UNSPACED:
        kinds[start:end] *= _WORD
    return kinds


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers, one to one."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(29)
    return values


def word_hashes(text: str) -> np.ndarray:
    """A 64-bit hash of each word or number, whatever its case, width and the punctuation around it.

    In Chinese, Japanese, Thai and other scripts without spaces, each character counts as a word.
    """
    folded = unicodedata.normalize("NFKC", text).casefold()
    points = np.frombuffer(folded.encode("utf-32-le", "replace"), np.uint32)
    kinds = _kinds().take(points, mode="clip")
    opens = np.ones(len(points), bool)
    opens[1:] = (kinds[1:] != _LETTER) | (kinds[:-1] != _LETTER)
    inside = kinds != _BREAK
    points, starts = points[inside], np.flatnonzero(opens[inside])
    if not len(starts):
        return np.empty(0, np.uint64)
    lengths = np.append(starts[1:], len(points)) - starts
    places = np.arange(len(points)) - np.repeat(starts, lengths)
    return np.add.reduceat(mix((places << 21 | points).view(np.uint64)), starts)


def ngram_hashes(words: np.ndarray, n: int) -> np.ndarray:
    """A hash of each run of n words, in order."""
    count = max(len(words) - n + 1, 0)
    hashes = words[:count].copy()
    for offset in range(1, n):
        hashes *= np.uint64(0xD6E8FEB86659FD93)
        hashes += words[offset : offset + count]
    return hashes


def distinct(hashes: np.ndarray) -> np.ndarray:
    """As np.unique, which takes several times as long on a document's worth of hashes."""
    hashes = np.sort(hashes)
    first = np.ones(len(hashes), bool)
    first[1:] = hashes[1:] != hashes[:-1]
    return hashes[first]


class BenchmarkIndex:
    """Finds the items of which a text holds at least `min_share` of the distinct word n-grams.

    One shared n-gram proves little: many problems end "where m and n are relatively prime".
    `items` counts each benchmark's items, and `too_short` those of under n words, which are never found.
    """

    def __init__(
        self, benchmarks: Mapping[str, Sequence[str]], n: int = NGRAM, min_share: float = MIN_SHARE
    ) -> None:
        self.n, self.min_share = n, min_share
        self.items = {name: len(texts) for name, texts in benchmarks.items()}
        self.too_short = dict.fromkeys(benchmarks, 0)
        self._names = [(name, number) for name, texts in benchmarks.items() for number in range(len(texts))]
        self._sizes = np.zeros(len(self._names), np.int64)
        # An entry is an n-gram's hash with its item's number in the lowest bits, so it sorts in place.
        self._item_bits = np.uint64(2 ** len(self._names).bit_length() - 1)
        entries = bytearray()
        for item, (name, number) in enumerate(self._names):
            grams = distinct(ngram_hashes(word_hashes(benchmarks[name][number]), n) & ~self._item_bits)
            entries += (grams | np.uint64(item)).tobytes()
            self._sizes[item] = len(grams)
            self.too_short[name] += not len(grams)
        self._entries = np.frombuffer(entries, np.uint64)
        self._entries.sort()
        # Most n-grams stop at this table, and never reach the binary search.
        bits = max(24, len(self._entries).bit_length() + 3)
        self._present, self._shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        for start in range(0, len(self._entries), 2**20):
            self._present[self._entries[start : start + 2**20] >> self._shift] = True

    def find(self, text: str) -> list[tuple[str, int]]:
        """(benchmark, the item's index) for each item in the text."""
        return self.find_words(word_hashes(text))

    def find_words(self, words: np.ndarray) -> list[tuple[str, int]]:
        grams = ngram_hashes(words, self.n) & ~self._item_bits
        grams = distinct(grams[self._present[grams >> self._shift]])
        starts = self._entries.searchsorted(grams)
        ends = self._entries.searchsorted(grams | self._item_bits, "right")
        found = ends > starts
        hits = [self._entries[start:end] for start, end in zip(starts[found], ends[found], strict=True)]
        if not hits:
            return []
        items, shared = np.unique(np.concatenate(hits) & self._item_bits, return_counts=True)
        return [self._names[item] for item in items[shared >= self.min_share * self._sizes[items]]]
