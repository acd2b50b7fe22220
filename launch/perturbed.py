"""Perturbed pools, for arms such as `{perturb: {code: remove-comments}}`.

Each is made from a pool's own documents, so from no held-out one, and is stored under what decides it.
"""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..code_data.perturb.kinds import VERSION
from ..common.errors import UserError
from ..common.files import (
    atomic,
    check_size,
    damaged,
    digest,
    file_hash,
    make_once,
    mended_by_deleting,
    read_json,
    write_json,
)
from ..common.printing import tallied
from ..common.progress import note
from ..common.workers import write_missing
from ..data_mix.corpus import Corpus
from ..data_mix.pool import ENTRY, Pool, token_hash
from ..data_mix.shards import token_type

PART_TOKENS = 2**23
BATCH_TOKENS = 2**20  # comments are swapped within a batch


def perturbed_name(pool: str, kind: str) -> str:
    return f"{pool}/{kind}"


def perturbed_pool(
    corpus: Corpus, pool: Pool, kind: str, data_folder: Path, workers: int | None = None
) -> Pool:
    """`pool` after a rule. A stopped job goes on."""
    held_out = [held.fingerprint for held in corpus.held_out.values() if held.domain == pool.domain]
    identity = [VERSION, kind, corpus.tokenizer_fingerprint, pool.name, pool.fingerprint, held_out]
    folder = data_folder / "perturbed" / f"{kind}-{digest(identity)}"
    make_once(folder / "pool", lambda: _build(corpus, pool, kind, folder, workers))
    return Pool(folder / "pool")


def outcomes(pool: Pool) -> dict[str, Any]:
    """Of a perturbed pool: its `documents` by outcome, its `rho`, and a line on the code left `untouched`."""
    with mended_by_deleting(pool.folder):
        return read_json(pool.folder.with_name("outcomes.json"), 1)


def _build(corpus: Corpus, pool: Pool, kind: str, folder: Path, workers: int | None) -> None:
    from ..code_data.perturb.summary import OUTCOMES, Summary

    # A batch is drawn from all over the pool, as neighbours often come from one repository.
    order = pool.entries["hash"].argsort(kind="stable")
    parts = _cut(pool, order, PART_TOKENS) if len(pool) else []
    folders = [folder / f"part-{number}" for number in range(len(parts))]
    dtype = token_type(corpus.vocab_size)
    work = partial(_write_part, corpus.tokenizer_file, dtype, pool, kind)
    write_missing(work, parts, folders, f"{kind}: {pool.name}", "documents", len, workers)

    counts, entries = Counter[str](), np.zeros(len(pool), ENTRY)
    for number, (part, path) in enumerate(zip(parts, folders, strict=True)):
        check_size(path / "entries.bin", len(part) * ENTRY.itemsize)
        with mended_by_deleting(path):
            made = read_json(path / "part.json", 1)
        if file_hash(path / "entries.bin") != made["checksum"]:
            raise damaged(path / "entries.bin")
        counts.update(made["counts"])
        entries[part] = np.fromfile(path / "entries.bin", ENTRY)
        entries["shard"][part] = number
    # Without its comments, a document may be empty, or the very text of a held-out one.
    held = corpus.held_out.get(pool.domain)
    entries = entries[
        (entries["length"] > 1) & ~np.isin(entries["hash"], held.entries["hash"] if held else [])
    ]
    about = {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}
    rho = int(entries["length"].sum()) / max(pool.tokens, 1)
    untouched = Summary(kind, counts).untouched()
    write_json(folder / "outcomes.json", {"documents": about, "rho": rho, "untouched": untouched}, 1)
    shards = [(path.resolve() / "tokens.bin", dtype.name) for path in folders]
    Pool.write(perturbed_name(pool.name, kind), pool.eos, shards, [entries], folder / "pool")
    note(f"{kind}: {pool.name}: {tallied(about)}")


def check_changed(domain: str, kind: str, pools: list[Pool]) -> None:
    if not any("changed" in outcome for pool in pools for outcome in outcomes(pool)["documents"]):
        raise UserError(
            f"{kind} changes no document of {domain}, so the arm would test nothing: it needs code that "
            "parses, and a tokenizer that decodes to the very text that it was given"
        )


def _cut(pool: Pool, indices: np.ndarray, tokens: int) -> list[np.ndarray]:
    """Runs of equal size, with about this many tokens or fewer."""
    return np.array_split(
        indices, min(-(-int(pool.entries["length"][indices].sum()) // tokens), len(indices))
    )


def _write_part(
    tokenizer_file: Path, dtype: np.dtype, pool: Pool, kind: str, indices: np.ndarray, folder: Path
) -> None:
    from ..code_data.perturb.batches import by_rule
    from ..common.records import Record
    from ..data_mix.tokenizer import encoder_for
    from .perturbing import make_job

    job, counts = make_job(kind), Counter[str]()
    encoder, rows, start = encoder_for(tokenizer_file), [], 0
    decode = encoder.reference.decode_batch
    with atomic(folder) as scratch:
        scratch.mkdir()
        with (scratch / "tokens.bin").open("wb") as file:
            for batch in _cut(pool, indices, BATCH_TOKENS):
                documents = [pool.document(index)[:-1] for index in batch.tolist()]
                old = decode([ids.tolist() for ids in documents], skip_special_tokens=False)
                records, done = by_rule(job, [Record({"text": text}, pool.name) for text in old])
                counts += done
                new = [fields["text"] if fields["text"].strip() else "" for fields in records]
                flat, bounds = encoder.encode(new)
                for number, ids in enumerate(documents):
                    if new[number] != old[number]:  # the others keep their very tokens
                        ids = flat[bounds[number] : bounds[number + 1]]
                    file.write(np.append(ids, pool.eos).astype(dtype).tobytes())
                    name, length = token_hash(ids), len(ids) + 1
                    rows.append((0, length, start, length, len(new[number].encode()), name))
                    start += length
        (scratch / "entries.bin").write_bytes(np.array(rows, ENTRY).tobytes())
        checksum = file_hash(scratch / "entries.bin")
        write_json(scratch / "part.json", {"counts": counts, "checksum": checksum}, 1)
