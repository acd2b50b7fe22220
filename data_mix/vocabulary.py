"""Settle the study's tokenizer: fetch it, or train it on a sample that leaves out held-out documents."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import UserError
from ..common.files import atomic, digest
from ..common.parts import Part, stamp
from ..common.progress import note, short
from .held_out import rank_limit
from .inputs import AnyPart, MegatronPart, content_key, read_documents, shuffled
from .sources import HeldOut, Source
from .stored import VERSION
from .tokenizer import StoredTokenizer, TokenizerSettings, fetch_tokenizer, store_tokenizer, train_tokenizer

CHARACTERS_PER_ENTRY = 256  # of the sample, from each domain, for each entry of the vocabulary
SAMPLED_PARTS = 4


def tokenizer_state(settings: TokenizerSettings) -> Any:
    return [settings.model_dump(), [stamp(file) for file in settings.local_files()]]


def settle_tokenizer(
    settings: TokenizerSettings,
    sources: dict[str, Source],
    parts: dict[str, Sequence[AnyPart]],
    held_out: HeldOut,
    folder: Path,
) -> StoredTokenizer:
    key = [VERSION, tokenizer_state(settings)]
    if settings.train:
        key.append(held_out.share)
        parts = {name: shuffled(group)[:SAMPLED_PARTS] for name, group in parts.items()}
        for name, source in sources.items():
            key.append([name, [content_key(part, source, folder) for part in parts[name]]])
    home = folder / "tokenizers" / digest(key)
    if home.exists():
        return StoredTokenizer.open(home)
    sample: dict[int, str] = {}
    if settings.train:
        domains = [name.partition("/")[0] for name in sources]
        for (name, source), domain in zip(sources.items(), domains, strict=True):
            size = max(settings.train, 4096) * CHARACTERS_PER_ENTRY // domains.count(domain)
            sample |= _sample(_trainable(source, parts[name], held_out, size), size)
        note(f"Training a tokenizer on {short(sum(map(len, sample.values())))} characters")
        tokenizer, eos = train_tokenizer(settings, (sample[key] for key in sorted(sample)))
    else:
        tokenizer, eos = fetch_tokenizer(settings)
    with atomic(home) as scratch:
        scratch.mkdir()
        store_tokenizer(tokenizer, eos, np.array(list(sample), "<u8"), scratch)
    return StoredTokenizer.open(home)


def _trainable(
    source: Source, parts: Sequence[AnyPart], held_out: HeldOut, size: int
) -> Iterator[tuple[int, str]]:
    """Texts that no domain can hold out, with their hashes."""
    limit = rank_limit(held_out)
    for part in parts:
        if isinstance(part, MegatronPart):
            raise UserError(
                f"{source.source}: is already tokenized, so set `tokenizer` to the one that made it"
            )
        read = 0
        for text, length, text_hash, rank in read_documents(part, source):
            if min(text_hash, rank) >= limit:
                yield text_hash, text[: size // 4]
            if (read := read + length) > max(size, 2**26):
                break
        if isinstance(part, Part):
            part.check_unchanged()


def _sample(texts: Iterator[tuple[int, str]], size: int) -> dict[int, str]:
    """The texts of lowest hash that fit in `size` characters, found in bounded memory."""
    kept: dict[int, str] = {}
    limit, added = 2**64, 0

    def trim() -> None:
        nonlocal limit
        total = 0
        for key in sorted(kept):
            if (total := total + len(kept[key])) > size:
                limit = min(limit, key)
                del kept[key]

    for key, text in texts:
        if key < limit:
            kept[key] = min(text, kept.get(key, text))
            if (added := added + len(text)) > size:
                trim()
                added = 0
    trim()
    return kept
