"""Adding a score to every record of some files."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..common.cache import work_folder
from ..common.files import atomic, digest, refuse_overwrite
from ..common.parts import PART_BYTES, Part, split_files
from ..common.progress import note
from ..common.records import check_output, write_records
from ..common.workers import write_missing
from .classifier import Classifier, batches, input_files


def score_files(
    classifier: Classifier,
    sources: Sequence[str | Path],
    out: Path | str,
    text_field: str | None = None,
    workers: int | None = None,
    part_bytes: int = PART_BYTES,
) -> None:
    """Write each record, in order and with `score`, as JSONL. Run again, it keeps the finished parts."""
    out = Path(out)
    files = input_files(sources)
    refuse_overwrite(files, [out])
    check_output(out)
    parts = split_files(files, part_bytes)
    names = [digest([classifier.identity, text_field, part.key]) for part in parts]
    with work_folder(out) as folder:
        # Each part is compressed as `out` is: gzip, zstd, bzip2 and xz streams may all be joined end to end.
        paths = [folder / f"{name}{out.suffix}" for name in names]
        if done := sum(path.exists() for path in paths):
            note(f"{done:,} of {len(parts):,} parts are scored already")
        work = partial(_score_part, classifier, text_field)
        write_missing(work, parts, paths, "Scoring", "bytes", lambda part: part.size, workers)
        with atomic(out) as scratch, scratch.open("wb") as joined:
            for path in paths:
                with path.open("rb") as file:
                    shutil.copyfileobj(file, joined, 2**20)


def _score_part(classifier: Classifier, text_field: str | None, part: Part, path: Path) -> None:
    def scored() -> Iterator[dict[str, Any]]:
        for batch in batches(part.records(), lambda record: record.text(text_field)):
            scores = classifier.score(record.text(text_field) for record in batch)
            for record, score in zip(batch, scores.tolist(), strict=True):
                _make_room(record.fields, "score")
                yield record.fields | {"score": score}

    write_records(path, scored())


def _make_room(fields: dict[str, Any], name: str) -> None:
    """Many corpora bring a quality `score` of their own, which is kept as `input_score`."""
    free = name
    while free in fields:
        free = f"input_{free}"
    if free != name:
        fields[free] = fields.pop(name)
