"""Perturb record files or source files into others."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.cache import work_folder
from ...common.errors import UserError
from ...common.files import Unreadable, atomic, digest, expand_home, read_json, write_json
from ...common.formats import RECORD_SUFFIXES, layout, read_file, suffix
from ...common.parts import stamp
from ...common.printing import tallied
from ...common.progress import note, progress
from ...common.records import Record, check_output, find_files, refuse_empty, write_records
from ...common.syntax import language_of_path
from ...common.workers import map_ordered
from .batches import Batch, Job, by_model, by_rule, even_batches, prompts
from .kinds import KINDS, VERSION
from .summary import Summary

if TYPE_CHECKING:
    from ...common.llm import LLM, Estimate, LLMSettings

REPLIES = ".replies.sqlite"  # beside the output, where readers of that folder pass it over


def perturb_files(
    job: Job, source: str | Path, out: Path, llm: "LLMSettings | None" = None, workers: int | None = None
) -> Summary:
    """Write JSONL or, from source files, a source file or a folder of them. A stopped job goes on."""
    files, summary = _inputs(source), Summary(job.kind, Counter())
    as_sources = _check_output(files, source, out)
    with work_folder(out) as work, ExitStack() as stack:
        if KINDS[job.kind].generated:
            client = stack.enter_context(_client(job, out, llm))
            note(str(client.estimate(prompts(job, map(job.sample, _records(files))))))
            batches = by_model(job, _records(files), client)
        else:
            step = partial(_stored, job, work / digest([VERSION, repr(job), *map(stamp, files)]))
            batches = map_ordered(step, enumerate(even_batches(_records(files), job.batch_bytes)), workers)
        advance = stack.enter_context(progress(job.kind, "samples"))

        def records() -> Iterator[dict[str, Any]]:
            for batch, done in batches:
                summary.counts.update(done)
                advance(len(batch))
                yield from batch
            if not summary.changed and summary.unused_replies:
                raise UserError(
                    f"{out}: is not written, as no reply was usable: {tallied(summary.unused_replies)}"
                )

        if as_sources:
            _write_sources(records(), expand_home(source), out)
        else:
            write_records(out, records())
    return summary


def estimate(job: Job, source: str | Path, out: Path, llm: "LLMSettings | None") -> "Estimate":
    """The requests and tokens that a generated perturbation still needs. Sends nothing."""
    with _client(job, out, llm) as client:
        return client.estimate(prompts(job, map(job.sample, _records(_inputs(source)))))


def _client(job: Job, out: Path, llm: "LLMSettings | None") -> "LLM":
    from ...common.llm import LLM

    if not llm:
        raise UserError(f"{job.kind} is written by a language model: name one with --server and --model")
    return LLM(llm, out.absolute().with_name(REPLIES))


def _inputs(source: str | Path) -> list[Path]:
    """Of a folder or glob that holds source files, those alone."""
    files = find_files(source)
    programs = [file for file in files if language_of_path(file.name)]
    if programs and (records := [file for file in files if suffix(file) in (".jsonl", ".parquet")]):
        raise UserError(
            f"{source}: holds both records ({records[0].name}) and source files ({programs[0].name}); "
            "pick one kind with a glob, such as '**/*.jsonl'"
        )
    refuse_empty(programs or files, source)
    return programs or files


def _records(files: list[Path]) -> Iterator[Record]:
    for file in files:
        if not language_of_path(file.name):
            yield from read_file(file)
            continue
        next(read_file(file), None)  # which names a file that is no text, but would change its line ends
        yield Record({"text": file.read_bytes().decode(layout(file)[1]), "path": str(file)}, f"{file}:1")


def _check_output(files: list[Path], source: str | Path, out: Path) -> bool:
    """Whether the output is source files, rather than records."""
    origin, target = expand_home(source).resolve(), out.resolve()
    if target.is_relative_to(origin) or any(file.resolve().is_relative_to(target) for file in files):
        raise UserError(f"{out}: would overwrite or join the input; choose a place outside {source}")
    if suffix(out) in RECORD_SUFFIXES or not language_of_path(files[0].name):
        check_output(out)
        return False
    if not origin.exists():
        raise UserError(f"{out}: a glob's files are written as records, so end the name in .jsonl")
    if origin.is_dir() and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out}: exists already; remove it, or name a new folder")
    return True


def _stored(job: Job, folder: Path, numbered: tuple[int, list[Record]]) -> Batch:
    """Only the fields that changed are stored, as the others may be of types that JSON lacks."""
    number, records = numbered
    path = folder / f"{number}.json"
    with suppress(Unreadable):
        stored = read_json(path, VERSION)
        pairs = zip(records, stored["changes"], strict=True)
        return [record.fields | change for record, change in pairs], Counter(stored["counts"])
    new, counts = by_rule(job, records)
    changes = [
        {key: value for key, value in fields.items() if value is not record.fields[key]}
        for record, fields in zip(records, new, strict=True)
    ]
    write_json(path, {"changes": changes, "counts": counts}, VERSION)
    return new, counts


def _write_sources(records: Iterable[dict[str, Any]], source: Path, out: Path) -> None:
    with atomic(out / source.name if source.is_file() and out.is_dir() else out) as scratch:
        for fields in records:
            path = scratch / Path(fields["path"]).relative_to(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(fields["text"].encode())
