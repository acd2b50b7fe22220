"""`curate`: raw files in, a folder for each domain and a report out."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...common.errors import UserError
from ...common.files import (
    Unreadable,
    clear_partial,
    digest,
    expand_home,
    locked,
    publish,
    read_json,
    remove,
    write_json,
)
from ...common.printing import tallied
from ...common.progress import progress
from ..executors import ExecutorSettings, run_tasks
from .documents import DOMAINS
from .duplicates import count_slices
from .inputs import find_batches, split_input
from .receipts import undone
from .rules import Rules
from .settings import CurateSettings
from .stages import RECEIPT, Sorter, Writer, benchmark_index, match, origin_of
from .tally import VERSION, Tally

REPORT = "report.json"
WORK = ".curating"
REPLACEABLE = re.compile(r"part-\d{6,}\.jsonl\.zst|\.DS_Store")
Task = TypeVar("Task")


def curate(
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    settings: CurateSettings | None = None,
    benchmarks: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Sort, filter and deduplicate `inputs` into `out/<domain>/`, and return the report.

    An input is a file, folder or glob, or `domain=PATH`. Documents that repeat an item of `benchmarks`
    ({name: texts}) are dropped. Called again, it goes on where it stopped. A finished curation of
    other inputs or settings is replaced only with `overwrite`.
    """
    settings, out = settings or CurateSettings(), expand_home(out).resolve()
    given = [split_input(item) for item in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    domains = tuple(dict.fromkeys([*DOMAINS, *(domain for domain, _ in given if domain)]))
    rules = Rules(settings)
    rules.check_domains(domains)
    if out.is_file():
        raise UserError(f"{out}: is a file; name a folder")
    outputs = {REPORT, WORK, ".lock", *domains, *_finished(out).get("domains", ())}
    for _, path in given:
        real = path.resolve()
        if real == out or (real.is_relative_to(out) and real.relative_to(out).parts[0] in outputs):
            raise UserError(f"{path}: is where the output goes; choose another --out")

    def is_output(path: Path) -> bool:
        return (path.name in outputs or path.name == out.name) and out in (
            path.resolve(),
            path.parent.resolve(),
        )

    tally, named = Tally(), ", ".join(str(path) for _, path in given)
    batches = find_batches(given, settings.exclude, settings.text_field, is_output, tally)
    if not batches:
        skipped = ", ".join(f"{count} {key[1]}" for key, count in sorted(tally.counts.items()))
        raise UserError(
            f"{named}: found no source code, notebook, Markdown, HTML, text or record file"
            + (f" (skipped: {skipped})" if skipped else "")
        )
    search = {
        "benchmarks": benchmarks or {},
        "n": settings.overlap_words,
        "min_share": settings.overlap_share,
    }
    chosen = settings.model_dump(mode="json", exclude={"executor"})
    work = out / WORK / digest([VERSION, chosen, rules.own_code(), search, domains])
    sorter = Sorter(settings, work / "benchmarks.json", domains, work)
    folders = [sorter.folder(batch) for batch in batches]
    fingerprint = digest([work.name, [folder.name for folder in folders]])
    run = work / fingerprint

    with locked(out):
        old = _finished(out)
        same = old.get("fingerprint") == fingerprint
        if not same or old.get("seal") != _seal(old, out):
            if old and not overwrite:
                cause = (
                    "has changed since it was curated"
                    if same
                    else "holds a curation of other settings, or of other or moved files"
                )
                raise UserError(f"{out}: {cause}; add --overwrite to replace it")
            if not _is_moving(run, out):
                _refuse_foreign(out, domains, old.get("domains", ()))
                write_json(sorter.benchmarks, search, VERSION)
                receipts = (folder / RECEIPT for folder in folders)  # an input given twice is sorted once
                left = undone(dict(zip(receipts, batches, strict=True)))
                _run("Sorting", "B", sorter, left, settings.executor, run, lambda batch: batch.part.size)
                report = _deduplicate(sorter, folders, run, tally)
                if not report["domains"] and (old.get("domains") or not report["dropped"]):
                    lost = {key: n["count"] for key, n in (report["dropped"] | report["skipped"]).items()}
                    cause = tallied(Counter(lost)) if lost else f"{named} holds no records"
                    raise UserError(f"{out}: is left as it was, since no document was kept ({cause})")
                report |= {"settings": chosen, "fingerprint": fingerprint}
                write_json(run / REPORT, report | {"seal": _seal(report, run / "domains")}, VERSION)
            _refuse_foreign(out, (), old.get("domains", ()))  # again, as the work may have taken days
            for name in (*old.get("domains", ()), REPORT):
                remove(out / name)
            for folder in sorted(run.glob("domains/*")):
                clear_partial(folder)
                publish(folder, out / folder.name)
            publish(run / REPORT, out / REPORT)
        remove(out / WORK)
        return _finished(out)


def _deduplicate(sorter: Sorter, folders: list[Path], run: Path, tally: Tally) -> dict[str, Any]:
    """Write the sorted batches without their duplicates under `run`, and add up the report."""
    executor, key_files = sorter.settings.executor, tuple(folder / "keys.npy" for folder in folders)
    match_files = tuple(run / f"matches-{index}.npy" for index in range(count_slices(key_files)))
    slices = undone({file.with_suffix(".json"): index for index, file in enumerate(match_files)})
    _run("Matching", "slices", partial(match, key_files, match_files), slices, executor, run)
    writer = Writer(match_files, sorter.domains, run)
    tasks = undone({writer.receipt(task[0]): task for task in enumerate(folders)})
    _run("Writing", "parts", writer, tasks, executor, run)
    for number, folder in enumerate(folders):
        tally.add_saved(folder / "tally.json")
        tally.add_saved(writer.tally_file(number))
    for reason in ("exact_duplicate", "near_duplicate"):
        for example in tally.examples.get(f"dropped/{reason}", ()):
            example["detail"] = f"repeats {origin_of(int(example['detail']), folders)}"
    index = benchmark_index(sorter.benchmarks)
    return tally.report(
        {name: {"items": n, "too_short": index.too_short[name]} for name, n in index.items.items()}
    )


def _run(
    label: str, unit: str, work: Callable[[Task], None], tasks: list[Task], executor: ExecutorSettings,
    run: Path, size: Callable[[Task], int] = lambda _: 1,
) -> None:  # fmt: skip
    if tasks:
        with progress(label, unit, sum(map(size, tasks))) as advance:
            for task in run_tasks(work, tasks, executor, run / "logs" / label):
                advance(size(task))


def _refuse_foreign(out: Path, new: Sequence[str], old: Sequence[str]) -> None:
    """The old domains' folders are about to go. An edited report may name any, so their files must tell."""
    for name in (*new, *old):
        folder = out / name
        replaceable = name in old and folder.is_dir()
        for path in folder.iterdir() if replaceable else [folder]:
            if path.exists() and not (replaceable and REPLACEABLE.fullmatch(path.name)):
                raise UserError(f"{path}: is in the way; move it, or choose another --out")


def _is_moving(run: Path, out: Path) -> bool:
    """Whether a stop came while the domains moved into place. Until then, the receipts tell what is done."""
    try:
        report = read_json(run / REPORT, VERSION)
    except Unreadable:
        return False
    moved = any(not (run / "domains" / name).exists() for name in report["domains"])
    return moved and not (out / REPORT).exists() and report["seal"] == _seal(report, run / "domains", out)


def _seal(report: dict[str, Any], staged: Path, moved: Path | None = None) -> str:
    """Changes if the report is edited, or one of its parts is lost or cut off."""
    folders = (
        moved / name if moved and not (staged / name).exists() else staged / name
        for name in report["domains"]
    )
    sizes = [[file.stat().st_size for file in sorted(folder.glob("part-*"))] for folder in folders]
    return digest([report | {"seal": None}, sizes])


def _finished(out: Path) -> dict[str, Any]:
    """The report of the curation that `out` holds, if any."""
    if not (out / REPORT).exists():
        return {}
    try:
        report = read_json(out / REPORT, VERSION, edited_ok=True)  # the seal tells, and --overwrite mends it
    except Unreadable as error:
        raise UserError(f"{error}; move it and any domains' folders, or choose another --out") from error
    names = report.get("domains") if "fingerprint" in report else None
    # These folders may be removed, so each must be a plain name.
    if not isinstance(names, dict) or any(not name[:1].isalnum() or "/" in name for name in names):
        raise UserError(f"{out / REPORT}: is not a curation's report; move it, or choose another --out")
    return report
