"""The tokenizer: fetched or trained once, stored in the data folder, and run by fastokens under a check."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from ..common.errors import UserError
from ..common.files import check_size, damaged
from ..common.settings import Count, Settings
from ..common.threads import interruptibly
from .hub import hub_errors
from .sources import locate
from .stored import Stored

if TYPE_CHECKING:
    import tokenizers

EOS = "<|endoftext|>"
USUAL_EOS = (EOS, "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[EOS]")
MAX_IDS = 2**22
CHECK_ONE_IN = 1000  # characters that `tokenizers` encodes too; it is 20 times slower
FOREIGN = 0.07  # of neighbouring ids; the right tokenizer changes under 1%, and another over 11%
_just_stored: dict[bytes, Any] = {}  # by its file's content, to spare a second load


def _locate(source: str, info: ValidationInfo) -> str:
    """Some tokenizers, such as gpt2, have a Hub name with no owner."""
    path = locate(source, info)
    return source if re.fullmatch(r"\w[\w-]*", source) and not Path(path).exists() else path


class TokenizerSettings(Settings):
    """A Hub name, a tokenizer.json (or its folder), or `{train: vocabulary size}`."""

    shorthand = "source"
    source: Annotated[str, AfterValidator(_locate)] | None = None
    train: Count | None = Field(None, ge=257, le=2**20)
    eos: str | None = None  # the token that closes a document; by default, the tokenizer's own

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.source is None) == (self.train is None):
            raise ValueError("give a Hub name, the path of a tokenizer.json, or {train: 8192}")
        return self

    def local_files(self) -> list[Path]:
        """The tokenizer.json, then its tokenizer_config.json if it has one."""
        if not self.source or not (path := Path(self.source)).is_absolute():
            return []
        path = path / "tokenizer.json" if path.is_dir() else path
        config = path.with_name("tokenizer_config.json")
        return [path, config] if path.name == "tokenizer.json" and config.exists() else [path]


def load_tokenizer(file: Path) -> "tokenizers.Tokenizer":
    """The reference tokenizer, set so that a special token's text stays text."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a plain Exception, or a panic in Rust, which is none
        raise UserError(f"{file}: cannot be read as a tokenizer.json: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def fetch_tokenizer(settings: TokenizerSettings) -> tuple["tokenizers.Tokenizer", str]:
    """An existing tokenizer, and its eos."""
    file, *configs = settings.local_files() or download_tokenizer(str(settings.source))
    tokenizer = load_tokenizer(file)
    if (highest := max(tokenizer.get_vocab().values(), default=0)) >= MAX_IDS:
        raise UserError(f"{file}: has the id {highest:,}, and a vocabulary may have up to {MAX_IDS:,} ids")
    for eos in [settings.eos] if settings.eos else [*map(_configured_eos, configs), *USUAL_EOS]:
        if isinstance(eos, str) and tokenizer.token_to_id(eos) is not None:
            return tokenizer, eos
    cause = f"has no token {settings.eos!r}" if settings.eos else "names no token to close a document"
    raise UserError(f"tokenizer {settings.source}: {cause}; set tokenizer.eos to one of its tokens")


def _configured_eos(config: Path) -> Any:
    try:
        eos = json.loads(config.read_bytes()).get("eos_token")
        return eos["content"] if isinstance(eos, dict) else eos
    except (ValueError, AttributeError, KeyError, RecursionError) as error:
        raise UserError(f"{config}: cannot be read: {error}") from None


def download_tokenizer(name: str) -> list[Path]:
    """The Hub's tokenizer.json, then its tokenizer_config.json if it has one."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    with hub_errors(f"tokenizer {name}: no such file, and the Hub gave no tokenizer.json"):
        if not isinstance(try_to_load_from_cache(name, "tokenizer.json"), str):
            get_hf_file_metadata(hf_hub_url(name, "tokenizer.json"))  # a download would retry for 30 s
        files = [Path(hf_hub_download(name, "tokenizer.json"))]
        with suppress(EntryNotFoundError):
            files.append(Path(hf_hub_download(name, "tokenizer_config.json")))
    return files


def train_tokenizer(settings: TokenizerSettings, texts: Iterable[str]) -> tuple["tokenizers.Tokenizer", str]:
    """Byte-level BPE, and its eos, which has id 0."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    eos = settings.eos or EOS
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.train or 0, special_tokens=[eos], initial_alphabet=alphabet, show_progress=False
    )
    interruptibly(lambda: tokenizer.train_from_iterator(texts, trainer))
    tokenizer.encode_special_tokens = True
    return tokenizer, eos


def store_tokenizer(tokenizer: "tokenizers.Tokenizer", eos: str, seen: np.ndarray, folder: Path) -> None:
    """Write tokenizer.json, and about.json with what is needed without loading it."""
    tokenizer.add_special_tokens([eos])  # were it an ordinary added token, its text would close a document
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    content, eos_id = tokenizer.to_str(), tokenizer.token_to_id(eos)
    if type(tokenizer.model).__name__ == "Unigram":
        content = _without_special_pieces(content)
    else:
        _just_stored.clear()
        _just_stored[content.encode()] = tokenizer
    (folder / "tokenizer.json").write_text(content, encoding="utf-8")
    size = max(tokenizer.get_vocab().values()) + 1
    fingerprint = _fingerprint(eos_id, folder / "tokenizer.json")
    _About(fingerprint=fingerprint, vocab_size=size, eos=eos_id, seen=len(seen)).write(folder / "about.json")
    (folder / "seen.bin").write_bytes(seen.tobytes())


def _fingerprint(eos: int | None, file: Path) -> str:
    return hashlib.sha256(f"{eos} ".encode() + file.read_bytes()).hexdigest()[:16]


def _without_special_pieces(content: str) -> str:
    """Unigram would match `</s>` in a text as its likeliest piece, so give it the least likelihood."""
    parsed = json.loads(content)
    special = {token["content"] for token in parsed["added_tokens"] if token["special"]}
    for piece in parsed["model"]["vocab"]:
        if piece[0] in special:
            piece[1] = -1e4
    return json.dumps(parsed, ensure_ascii=False)


class _About(Stored):
    fingerprint: str
    vocab_size: int
    eos: int
    seen: int


@dataclass(frozen=True)
class StoredTokenizer:
    folder: Path
    fingerprint: str
    vocab_size: int
    eos: int

    @classmethod
    def open(cls, folder: Path) -> "StoredTokenizer":
        about, file = _About.read(folder / "about.json"), folder / "tokenizer.json"
        if not file.is_file() or _fingerprint(about.eos, file) != about.fingerprint:
            raise damaged(file)
        check_size(folder / "seen.bin", 8 * about.seen)
        return cls(folder, about.fingerprint, about.vocab_size, about.eos)

    @property
    def file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def slow_marker(self) -> Path:
        """Exists once fastokens has failed on this tokenizer."""
        return self.folder.with_name(f"{self.fingerprint}.slow")

    def seen(self) -> np.ndarray:
        """The hashes of the texts on which it was trained here."""
        return np.fromfile(self.folder / "seen.bin", "<u8")


class Encoder:
    """fastokens, with a sample of each batch compared against tokenizers."""

    def __init__(self, file: Path) -> None:
        import fastokens

        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # processes share the work more cheaply
        self.reference = _just_stored.pop(file.read_bytes(), None) or load_tokenizer(file)
        self.fast: Any
        try:
            self.fast = fastokens.Tokenizer.from_file(str(file))
        except ValueError:
            self.fast = None

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """All ids in a row, and each text's bounds in it."""
        return self.encode_fast(texts) or self.encode_slowly(texts)

    def encode_fast(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray] | None:
        """None if fastokens cannot be used."""
        if self.fast is None:
            return None
        try:
            flat, offsets = self.fast.encode_batch_flat(texts, split_special_tokens=True)
        except ValueError:  # such as a text past its regular expression's limits
            return self.encode_slowly(texts)
        ids, bounds = np.frombuffer(flat, "<u4"), np.frombuffer(offsets, "<i8")
        budget = sum(map(len, texts)) // CHECK_ONE_IN
        for index in np.random.default_rng(len(ids)).permutation(len(texts)).tolist():
            if not self._agrees(texts[index], ids[bounds[index] : bounds[index + 1]], max(budget, 1000)):
                return None
            if (budget := budget - len(texts[index])) <= 0:
                break
        return ids, bounds

    def _agrees(self, text: str, ids: np.ndarray, characters: int) -> bool:
        """Compare a long text's start alone, unless that differs, as it may near the cut."""
        if len(text) > characters:
            start = self._reference_ids(text[:characters])[:-8]
            if start and ids[: len(start)].tolist() == start:
                return True
        return ids.tolist() == self._reference_ids(text)

    def _reference_ids(self, text: str) -> list[int]:
        return self.reference.encode(text, add_special_tokens=False).ids

    def is_foreign(self, documents: list[list[int]]) -> bool:
        """Whether another tokenizer made these ids: decoded and encoded again, many are split otherwise."""
        added, pairs, lost = self.reference.get_added_tokens_decoder(), 0, 0
        for ids in documents:
            again = set(pairwise(self._reference_ids(self.reference.decode(ids))))
            own = [pair for pair in pairwise(ids) if added.keys().isdisjoint(pair)]
            pairs, lost = pairs + len(own), lost + sum(pair not in again for pair in own)
        # Synthetic ids stand for no text, and lack the few very common tokens of a language.
        counts = np.unique([*chain(*documents)], return_counts=True)[1]
        return pairs >= 1000 and lost > FOREIGN * pairs and bool(counts.max() > 10 * counts.mean())

    def encode_slowly(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        try:
            rows = [row.ids for row in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise UserError(f"the tokenizer cannot encode a document: {error}") from None
        return np.fromiter(chain(*rows), np.uint32), np.cumsum([0, *map(len, rows)])


encoder_for = lru_cache(1)(Encoder)
