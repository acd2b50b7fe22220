"""`prepare`: from a study's sources to token pools, doing only what is not yet done."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import UserError
from ..common.files import Unreadable, clear_partial, digest, locked
from ..common.parts import Part
from ..common.progress import note, progress, short
from .corpus import Corpus
from .executors import ExecutorSettings, run_tasks
from .held_out import Barred, choose
from .inputs import AnyPart, content_file, hash_content, source_parts, source_state
from .pool import ENTRY, Pool
from .sources import Domain, HeldOut, Source
from .stored import VERSION, Stored
from .tokenizer import StoredTokenizer, TokenizerSettings
from .tokenizing import Shard, Stock
from .vocabulary import settle_tokenizer, tokenizer_state

WORTH_WORKERS = 16 * 2**20  # bytes on disk; less is done before a worker has started
WORTH_HASHERS = 2**32


class Manifest(Stored):
    """The folders that hold what was prepared for one set of sources and settings."""

    tokenizer: str
    train: list[str]
    held_out: list[str]
    fast: bool


def prepare(
    domains: Mapping[str, Domain],
    tokenizer: TokenizerSettings,
    held_out: HeldOut,
    folder: Path,
    workers: int | None = None,
    executor: ExecutorSettings | None = None,
) -> Corpus:
    """Tokenize the domains into `folder`, hold out documents, and open the result.

    Any number of processes may call it at once: one works and the others wait.
    The result depends on neither `workers` nor `executor`.
    """
    folder, executor = Path(folder).absolute(), executor or ExecutorSettings()
    if workers:
        executor = executor.model_copy(update={"workers": workers})
    sources = {pool: s for name in sorted(domains) for pool, s in domains[name].named_sources(name).items()}

    def manifest() -> Path:
        states = {name: source_state(source, folder) for name, source in sources.items()}
        key = digest([VERSION, states, tokenizer_state(tokenizer), held_out.model_dump()])
        return folder / "corpora" / f"{key}.json"

    if corpus := _open(manifest(), folder):
        return corpus
    with ExitStack() as lock:
        try:
            lock.enter_context(locked(folder))
        except UserError:
            note(f"Waiting for another process that is preparing data in {folder}")
            lock.enter_context(locked(folder, wait=True))
        if corpus := _open(manifest(), folder):
            return corpus
        for kind in ("shards", "pools", "tokenizers"):
            clear_partial(folder / kind)
        before = {name: source_state(s, folder) for name, s in sources.items() if s.kind != "hub"}
        parts = {name: source_parts(source, folder) for name, source in sources.items()}
        path = manifest()
        stored = settle_tokenizer(tokenizer, sources, parts, held_out, folder)
        stocks = _tokenize(sources, parts, stored, executor, folder)
        for name, state in before.items():
            if source_state(sources[name], folder) != state:
                raise UserError(f"{sources[name].source}: changed while it was being read; run again")
        if (count := sum(len(stock.shards) for stock in stocks)) > 1000:
            note(f"Choosing held-out documents, and indexing {count:,} shards")
        content = _write_pools(stocks, stored, held_out, folder)
        content.write(path)
    return _corpus(content, folder)


def _open(path: Path, folder: Path) -> Corpus | None:
    """None if anything is missing or damaged. Preparing then makes it again, or says what to delete."""
    with suppress(Unreadable):
        return _corpus(Manifest.read(path), folder)
    return None


def _corpus(manifest: Manifest, folder: Path) -> Corpus:
    tokenizer = StoredTokenizer.open(folder / "tokenizers" / manifest.tokenizer)
    if manifest.fast and tokenizer.slow_marker.exists():
        raise Unreadable(f"{folder}: fastokens has since failed on its tokenizer; run the command again")
    pools: dict[str, list[Pool]] = {}
    for pool in (Pool(folder / "pools" / key) for key in manifest.train):
        pools.setdefault(pool.domain, []).append(pool)
    held_out = {pool.domain: pool for pool in (Pool(folder / "pools" / key) for key in manifest.held_out)}
    return Corpus(tokenizer.file, tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eos, pools, held_out)


def _tokenize(
    sources: dict[str, Source],
    parts: dict[str, Sequence[AnyPart]],
    tokenizer: StoredTokenizer,
    executor: ExecutorSettings,
    folder: Path,
) -> list[Stock]:
    """Build shards in rounds, until each source is whole or has its `max_tokens`."""
    fast = not tokenizer.slow_marker.exists()
    shards = {
        name: [Shard(part, source, tokenizer, fast, folder) for part in parts[name]]
        for name, source in sources.items()
    }
    while True:
        wanted = {name: _wanted(shards[name], source.max_tokens) for name, source in sources.items()}
        _hash([shard.part for group in wanted.values() for shard in group], executor, folder)
        missing = {s.folder: s for group in wanted.values() for s in group if not s.folder.exists()}
        if not missing:
            break
        _build(list(missing.values()), executor, folder)
        if fast and tokenizer.slow_marker.exists():
            note("fastokens fails on this vocabulary, so the slower tokenizers library makes every shard")
            return _tokenize(sources, parts, tokenizer, executor, folder)
    stocks = []
    for name, group in wanted.items():
        tokens = sum(shard.about.tokens for shard in group)
        if blank := sum(shard.about.blank for shard in group):
            note(f"{name}: left out {blank:,} blank document{'s' * (blank > 1)}")
        if not tokens:
            raise UserError(f"{sources[name].source}: holds no text")
        stocks.append(Stock(name, group, max(tokens - (sources[name].max_tokens or tokens), 0)))
    return stocks


def _wanted(shards: list[Shard], max_tokens: int | None) -> list[Shard]:
    """The first shards that reach `max_tokens`, judged by those already built."""
    if not max_tokens:
        return shards
    tokens = 0
    for built, shard in enumerate(shards):
        if tokens >= max_tokens:
            return shards[:built]
        if not shard.folder.exists():
            needed = math.ceil(built * max_tokens / tokens) if tokens else built + 1
            return shards[: min(needed, 64 * built + 1)]  # a few small files must not cause a huge download
        tokens += shard.about.tokens
    return shards


def _hash(parts: list[AnyPart], executor: ExecutorSettings, folder: Path) -> None:
    """Hash the files that are new or have a new stamp, each once."""
    files = {content_file(part, folder): part for part in parts if isinstance(part, Part)}
    new = [part for file, part in files.items() if not file.exists()]
    if (size := sum(state.size for part in new for state in part.stamps)) < WORTH_HASHERS:
        executor = ExecutorSettings(workers=1)
    with progress("Hashing sources", "B", size) as advance:
        for part in run_tasks(partial(hash_content, folder=folder), new, executor, folder / "logs"):
            advance(sum(state.size for state in part.stamps))


def _build(shards: list[Shard], executor: ExecutorSettings, folder: Path) -> None:
    size = sum(shard.part.size for shard in shards)
    if executor == ExecutorSettings() and size < WORTH_WORKERS:
        executor = ExecutorSettings(workers=1)
    shards.sort(key=lambda shard: (shard.source.source, getattr(shard.part, "order", ())))
    tokens = 0
    with progress("Tokenizing", "shards", len(shards)) as advance:
        for shard in run_tasks(Shard.build, shards, executor, folder / "logs"):
            if shard.folder.exists():
                tokens += shard.about.tokens
            elif not (shard.fast and shard.tokenizer.slow_marker.exists()):
                raise UserError(f"{shard.folder}: is missing; the data folder must be shared by all nodes")
            advance(1, f"{short(tokens)} tokens")


def _write_pools(
    stocks: list[Stock], tokenizer: StoredTokenizer, held_out: HeldOut, folder: Path
) -> Manifest:
    def write(name: str, shards: list[Shard], choice: Any, chunks: Iterable[np.ndarray]) -> Pool:
        home = folder / "pools" / digest([name, [shard.folder.name for shard in shards], choice])
        if home.exists():
            return Pool(home)
        files = [(shard.folder / "tokens.bin", shard.about.dtype) for shard in shards]
        entries = (rows[list(ENTRY.names or ())].astype(ENTRY) for rows in chunks)
        return Pool.write(name, tokenizer.eos, files, entries, home)

    held, held_keys, train_keys = {}, [], []
    for domain in dict.fromkeys(stock.domain for stock in stocks):
        own = [stock for stock in stocks if stock.domain == domain]
        held[domain] = rows = choose(own, held_out, tokenizer.seen())
        if len(rows):
            shards = [shard for stock in own for shard in stock.shards]
            choice = ["held out", hashlib.sha256(rows.tobytes()).hexdigest()]
            held_keys.append(write(domain, shards, choice, [rows]).folder.name)
        elif held_out.share:
            note(f"{domain}: has too few documents or groups to hold any out, so it gets no bits per byte")
    barred = Barred.of(held)
    for stock in stocks:
        marks = hashlib.sha256()
        for _, out in barred.mark(stock):
            marks.update(out.tobytes())
        kept = (rows[~out] for rows, out in barred.mark(stock))
        pool = write(stock.name, stock.shards, [stock.surplus, marks.hexdigest()], kept)
        if not len(pool):
            cause = (
                "max_tokens is less than a document" if stock.surplus else "other domains hold them all out"
            )
            raise UserError(f"{stock.name}: has no document left to train on: {cause}")
        train_keys.append(pool.folder.name)
    fast = stocks[0].shards[0].fast
    return Manifest(tokenizer=tokenizer.folder.name, train=train_keys, held_out=held_keys, fast=fast)
