"""Turn each part of a source into a shard: tokens.bin, tokens.idx, and a row about each document."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_hexdigest

from ..common.errors import UserError
from ..common.files import atomic, damaged, digest
from ..common.parts import Part
from ..common.workers import batched
from .hub import HubPart
from .inputs import AnyPart, MegatronPart, content_key, read_documents
from .pool import ENTRY, token_hashes
from .shards import Index, TokenType, mapped, token_type, write_index
from .sources import Source
from .stored import VERSION, Stored
from .tokenizer import StoredTokenizer, encoder_for

DOCUMENT = np.dtype([*ENTRY.descr, ("text_hash", "<u8"), ("rank", "<u8")])
BATCH_BYTES = 2**20
LEAST_BYTES = 128  # that a document counts for, which bounds the number in a batch
SET_TOKENIZER = "set `tokenizer` to the one that made it"


class Disagreement(Exception):
    """fastokens cannot be trusted with this tokenizer."""


class _About(Stored):
    tokens: int
    dtype: TokenType
    blank: int
    checksum: str  # of documents.bin


@dataclass(frozen=True)
class Shard:
    """One part, tokenized. Its folder is named after all that decides its content, and appears whole."""

    part: AnyPart
    source: Source
    tokenizer: StoredTokenizer
    fast: bool
    data: Path  # the data folder

    @cached_property
    def folder(self) -> Path:
        content = content_key(self.part, self.source, self.data)
        return self.data / "shards" / digest([VERSION, content, self.tokenizer.fingerprint, self.fast])

    @cached_property
    def about(self) -> _About:
        return _About.read(self.folder / "shard.json")

    def documents(self) -> np.ndarray:
        path = self.folder / "documents.bin"
        if not path.is_file():
            raise damaged(path)
        content = np.fromfile(path, np.uint8)
        if xxh3_128_hexdigest(content.data) != self.about.checksum:
            raise damaged(path)
        return content.view(DOCUMENT)

    def build(self) -> None:
        if self.folder.exists() or (self.fast and self.tokenizer.slow_marker.exists()):
            return
        try:
            with atomic(self.folder) as scratch:
                scratch.mkdir()
                if isinstance(self.part, MegatronPart):
                    rows, dtype, blank = self._adopt(self.part, scratch)
                else:
                    rows, dtype, blank = self._tokenize(self.part, scratch)
                (scratch / "documents.bin").write_bytes(content := rows.tobytes())
                checksum = xxh3_128_hexdigest(content)
                about = _About(tokens=rows["length"].sum(), dtype=dtype.name, blank=blank, checksum=checksum)
                about.write(scratch / "shard.json")
        except Disagreement:
            self.tokenizer.slow_marker.touch()
        except OSError:
            if not self.folder.exists():  # else a worker that outlived a killed run has made it
                raise

    def _tokenize(self, part: Part | HubPart, folder: Path) -> tuple[np.ndarray, np.dtype, int]:
        encoder, dtype = encoder_for(self.tokenizer.file), token_type(self.tokenizer.vocab_size)
        encode = encoder.encode_fast if self.fast else encoder.encode_slowly
        chunks, blank = [np.zeros(0, DOCUMENT)], 0
        with (folder / "tokens.bin").open("wb") as file:
            for batch in batched(
                read_documents(part, self.source), BATCH_BYTES, lambda row: max(row[1], LEAST_BYTES)
            ):
                filled = [document for document in batch if document[0] and not document[0].isspace()]
                blank += len(batch) - len(filled)
                if not filled:
                    continue
                texts, *columns = zip(*filled, strict=True)
                if not (encoded := encode(list(texts))):
                    raise Disagreement
                ids, bounds = encoded
                file.write(np.insert(ids.astype(dtype), bounds[1:], self.tokenizer.eos).data)
                rows = np.zeros(len(texts), DOCUMENT)
                for name, column in zip(("bytes", "text_hash", "rank"), columns, strict=True):
                    rows[name] = np.array(column, np.uint64)
                rows["length"] = rows["stored"] = np.diff(bounds) + 1
                rows["hash"] = token_hashes(ids, bounds[:-1], bounds[1:])
                chunks.append(rows)
        rows = np.concatenate(chunks)
        rows["start"] = rows["length"].cumsum() - rows["length"]
        write_index(folder / "tokens.idx", dtype, rows["start"], rows["length"])
        return rows, dtype, blank

    def _adopt(self, part: MegatronPart, folder: Path) -> tuple[np.ndarray, np.dtype, int]:
        """Link to the tokens where they are, and read them once to check and hash them."""
        index, file = Index.open(part.prefix), Path(f"{part.prefix}.bin")
        (folder / "tokens.bin").symlink_to(file.absolute())
        starts, stored = index.documents(part.first, part.stop)
        rows = np.zeros(len(starts), DOCUMENT)
        rows["start"], rows["stored"] = starts, stored
        for chunk in (
            np.split(rows, np.flatnonzero(np.diff(starts // (4 * BATCH_BYTES))) + 1) if len(rows) else ()
        ):
            low, high = chunk["start"].min(), (chunk["start"] + chunk["stored"]).max()
            ids = mapped(file, index.dtype)[low:high]  # mapped anew, so that pages already read are let go
            if len(ids) < high - low:
                raise UserError(f"{part.prefix}.idx: points outside its .bin")
            if ids.min() < 0 or ids.max() >= self.tokenizer.vocab_size:
                raise UserError(
                    f"{file}: holds ids from {ids.min()} to {ids.max()}, and the tokenizer has "
                    f"{self.tokenizer.vocab_size}; {SET_TOKENIZER}"
                )
            begins = chunk["start"] - low
            chunk["length"] = chunk["stored"] + (ids[begins + chunk["stored"] - 1] != self.tokenizer.eos)
            chunk["hash"] = token_hashes(ids, begins, begins + chunk["length"] - 1)
        sample = rows[:: len(rows) // 32 + 1]
        spans = zip(sample["start"], np.minimum(sample["stored"], 256), strict=True)
        documents = [mapped(file, index.dtype)[start : start + length].tolist() for start, length in spans]
        if encoder_for(self.tokenizer.file).is_foreign(documents):
            raise UserError(f"{file}: its ids make no text with this tokenizer; {SET_TOKENIZER}")
        rows["text_hash"] = rows["rank"] = rows["hash"]
        rows = rows[rows["length"] > 1]
        return rows, index.dtype, part.stop - part.first - len(rows)


@dataclass(frozen=True)
class Stock:
    """A source's shards, before any document is held out."""

    name: str
    shards: list[Shard]
    surplus: int  # tokens past `max_tokens`, which the last shard gives up

    @property
    def domain(self) -> str:
        return self.name.partition("/")[0]

    @property
    def tokens(self) -> int:
        return sum(shard.about.tokens for shard in self.shards) - self.surplus

    def documents(self, first_shard: int = 0) -> Iterator[np.ndarray]:
        """A shard's rows at a time, with the shards numbered from `first_shard`."""
        for number, shard in enumerate(self.shards, first_shard):
            rows = shard.documents()
            rows["shard"] = number
            if self.surplus and shard is self.shards[-1]:
                # A sample from all over the shard, in an order unrelated to the held-out ranks.
                order = rows["hash"].byteswap().argsort(kind="stable")
                fits = rows["length"][order].cumsum() <= shard.about.tokens - self.surplus
                rows = rows[np.sort(order[fits])]
            yield rows
