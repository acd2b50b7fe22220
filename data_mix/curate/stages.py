"""Sorting a batch, matching a slice of the keys, and writing a batch. Each ends with a receipt."""

import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from xopen import xopen

from ...common.arrays import save_array
from ...common.files import atomic, digest, read_json, remove
from ...common.formats import MAX_RECORD, Record, naming, open_bytes
from ...common.overlap import BenchmarkIndex
from ...common.records import write_records
from . import duplicates
from .credentials import is_secret_file, secret_line
from .documents import Document, convert, sort
from .inputs import Batch, origin
from .receipts import write_receipt
from .rules import Rules
from .settings import CurateSettings
from .tally import VERSION, Tally

MAX_CHARACTERS = 8 * 2**20  # of one document; hashing its words takes 50 bytes for each
UNSORTED = "unsorted"
RECEIPT = "receipt.json"


@dataclass(frozen=True)
class Sorter:
    """Sorts and filters one batch into a folder of documents, their keys and a tally."""

    settings: CurateSettings
    benchmarks: Path
    domains: tuple[str, ...]
    work: Path

    def folder(self, batch: Batch) -> Path:
        return self.work / digest([batch.part.key, str(batch.base), batch.domain, batch.holds])

    def __call__(self, batch: Batch) -> None:
        tally, rules = Tally(), Rules(self.settings)
        keys, rows = array("Q"), array("q")  # a row is a domain, a size and a number of keys

        def kept() -> Iterator[dict[str, Any]]:
            for document in self._documents(batch, tally):
                if self._passes(document, batch, rules, tally):
                    own = duplicates.keys_of(document, self.settings.near_duplicates)
                    keys.frombytes(own.tobytes())
                    rows.extend((self.domains.index(document.domain), len(document.encoded), len(own)))
                    yield _fields(document)

        remove(self.folder(batch))
        with atomic(self.folder(batch)) as folder:
            write_records(folder / "documents.jsonl.zst", kept())
            table = np.asarray(rows).reshape(-1, 3)
            save_array(folder / "rows.npy", table[:, :2])
            duplicates.save_keys(folder / "keys.npy", np.asarray(keys, np.uint64), table[:, 2])
            tally.save(folder / "tally.json")
            write_receipt(folder / RECEIPT, list(folder.iterdir()))

    def _documents(self, batch: Batch, tally: Tally) -> Iterator[Document]:
        if batch.holds == "records":
            for record in batch.part.records():
                yield _from_record(record, batch.base, self.settings.text_field)
            return
        for path in batch.part.files:
            name = origin(path, batch.base)
            with naming(path), path.open("rb") as file:
                content = file.read(min(path.stat().st_size, MAX_RECORD) + 1)
            if len(content) > MAX_RECORD:
                tally.drop("oversized", UNSORTED, name)
                continue
            try:
                text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
            except UnicodeDecodeError as error:
                tally.drop("not_utf8", UNSORTED, name, detail=f"byte {error.start}")
                continue
            in_tree = batch.holds == "tree"
            yield Document(text, name, path=name, sources=tuple(name.split("/")[:-1]), in_tree=in_tree)

    def _passes(self, document: Document, batch: Batch, rules: Rules, tally: Tally) -> bool:
        # No excerpt is taken of a text until it is known to hold no secret.
        reason = "secret" if is_secret_file(document.path) else convert(document)
        if reason or len(document.text) > MAX_CHARACTERS:
            tally.drop(reason or "oversized", UNSORTED, document.origin)
            return False
        sort(document, self.settings.min_density, batch.domain)
        if line := secret_line(document.text):
            tally.drop("secret", document.domain, document.origin, detail=f"line {line}")
            return False
        if broken := rules.broken(document):
            tally.drop(broken[0], document.domain, document.origin, document.text, broken[1])
            return False
        index = benchmark_index(self.benchmarks)
        if index.items and (items := index.find_words(document.words)):
            tally.overlap(document.domain, items)
            detail = ", ".join(f"{name} item {item}" for name, item in items[:3])
            tally.drop("contaminated", document.domain, document.origin, document.text, detail)
            return False
        return True


@lru_cache(1)
def benchmark_index(path: Path) -> BenchmarkIndex:
    return BenchmarkIndex(**read_json(path, VERSION))


def _from_record(record: Record, base: Path, text_field: str | None) -> Document:
    def value(*names: str) -> str:
        found = next((lower[name] for name in names if name in lower), "")
        return found if isinstance(found, str) else ""

    text, key, place = record.text(text_field), record.text_key(text_field), origin(record.place, base)
    fields = {name: content for name, content in record.fields.items() if name != key}
    if isinstance(fields.get("path"), str):  # the reader gives a text file's whole path
        fields["path"] = origin(fields["path"], base)
    lower = {name.strip().lower(): content for name, content in fields.items()}
    path = value("path", "file_path", "filename", "max_stars_repo_path")
    is_address = path.endswith(".php") and "<?" not in text  # of a page, and not the name of a program
    return Document(
        text, place, fields,
        path="" if is_address else path,
        label=value("language", "lang").strip().lower(),
        sources=(value("source"), value("url"), *place.split("/")),
    )  # fmt: skip


def origin_of(number: int, folders: list[Path]) -> str:
    """Where the document with this number came from."""
    batch, row = divmod(number, 1 << duplicates.ROW_BITS)
    line, _ = next(islice(_sorted_documents(folders[batch]), row, None))
    return str(json.loads(line)["origin"])


def _sorted_documents(folder: Path) -> Iterator[tuple[bytes, list[int]]]:
    """Each line that a Sorter kept, with its domain's number and its size."""
    with naming(folder), open_bytes(folder / "documents.jsonl.zst") as lines:
        yield from zip(lines, np.load(folder / "rows.npy").tolist(), strict=True)


def _fields(document: Document) -> dict[str, Any]:
    fields = {"origin": document.origin} | document.fields | {"text": document.text}
    if document.language and (document.program or not document.label):
        fields["language"] = document.language
    return fields


def match(key_files: Sequence[Path], match_files: Sequence[Path], index: int) -> None:
    duplicates.match_slice(key_files, match_files, index)
    write_receipt(match_files[index].with_suffix(".json"), [match_files[index]])


@dataclass(frozen=True)
class Writer:
    """Writes one batch's documents, less the duplicates, to a file in each domain's folder."""

    match_files: tuple[Path, ...]
    domains: tuple[str, ...]
    work: Path

    def tally_file(self, number: int) -> Path:
        return self.work / f"tally-{number}.json"

    def receipt(self, number: int) -> Path:
        return self.work / f"receipt-{number}.json"

    def _part(self, domain: str, number: int) -> Path:
        return self.work / "domains" / domain / f"part-{number:06}.jsonl.zst"

    def __call__(self, task: tuple[int, Path]) -> None:
        number, folder = task
        found = duplicates.duplicates_in(number, self.match_files).T.tolist()
        tally, repeated = Tally(), {row: (original, near) for row, original, near in found}
        files: dict[str, IO[bytes]] = {}
        with ExitStack() as stack:
            for row, (line, (which, size)) in enumerate(_sorted_documents(folder)):
                domain = self.domains[which]
                if row in repeated:
                    fields, (original, near) = json.loads(line), repeated[row]
                    reason = "near_duplicate" if near else "exact_duplicate"
                    tally.drop(reason, domain, str(fields["origin"]), fields["text"], str(original))
                    continue
                if domain not in files:
                    path = stack.enter_context(atomic(self._part(domain, number)))
                    files[domain] = stack.enter_context(xopen(path, "wb", threads=0))
                files[domain].write(line)
                tally.counts["kept", domain] += 1
                tally.counts["bytes", domain] += size
        tally.save(self.tally_file(number))
        parts = [self._part(domain, number) for domain in files]
        write_receipt(self.receipt(number), [*parts, self.tally_file(number)])
