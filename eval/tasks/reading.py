"""A task's records, from local files or the Hub."""

import glob
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import UserError
from ...common.records import Record, find_files, read_records
from ..settings import EvalSettings, Task
from .layouts import LAYOUTS


def task_sources(task: Task, folder: Path | None) -> tuple[str, str | None]:
    """Where the items are, and where the few-shot examples are, unless among the items."""
    source, shots = task.source, task.shots_source
    if not source and folder:
        source = _in_folder(folder, f"{task.stem}_{task.split}") or _in_folder(folder, str(task.stem))
        shots = shots or (task.shots_split and _in_folder(folder, f"{task.stem}_{task.shots_split}"))
        if not source:
            raise UserError(f"{folder}: has no {task.stem}_{task.split}.*, {task.stem}.* or {task.stem}/")
    if not (source := source or task.hub):
        raise UserError(f"{task.name} is not on the Hub; give its path: {{name: {task.name}, source: PATH}}")
    has_splits = not Path(source).is_absolute() or task.layout == "mbpp"
    return source, shots or (source if has_splits and task.shots_split else None)


def task_files(settings: EvalSettings) -> list[Path]:
    """The local files that the tasks read."""
    sources = filter(None, (one for task in settings.tasks for one in task_sources(task, settings.folder)))
    return [file for source in sources if Path(source).is_absolute() for file in find_files(source)]


def _in_folder(folder: Path, stem: str) -> str | None:
    found = sorted([*folder.glob(f"{glob.escape(stem)}.*"), *filter(Path.is_dir, [folder / stem])])
    if len(found) > 1:
        raise UserError(f"{folder}: has both {found[0].name} and {found[1].name}; keep one, or give a source")
    return str(found[0]) if found else None


def read_split(task: Task, source: str, split: str) -> Iterator[Record]:
    """Records with the layout's fields, and with `_subset` (the file's name, if local) and `_folder`."""
    for record in _local(source) if Path(source).is_absolute() else _from_hub(task, source, split):
        try:
            extra = LAYOUTS[task.layout](record, split) if task.layout else {}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{record.place}: is not a record of {task.layout}: {error}") from None
        if extra is not None:
            record.fields.update(extra)
            yield record


def _local(source: str) -> Iterator[Record]:
    for path in find_files(source):
        for record in read_records(path):
            record.fields.update(_subset=path.name.partition(".")[0], _folder=path.parent.name)
            yield record


def _from_hub(task: Task, name: str, split: str) -> Iterator[Record]:
    import datasets
    from huggingface_hub import dataset_info

    for subset in task.subset or [""]:
        place = " ".join(filter(None, (name, subset, split)))
        try:
            if task.revision:  # without the Hub, datasets would read whichever revision it cached last
                dataset_info(name, revision=task.revision, timeout=10)
            remote = f"hf://datasets/{name}"  # or a folder of this name in the working directory is read
            rows = list(datasets.load_dataset(remote, subset or None, split=split, revision=task.revision))
        except Exception as error:  # datasets, the Hub client and the network each have their own
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{task.name}: cannot load {place} from the Hub: {cause}\n"
                f"To use a local copy, write {{name: {task.name}, source: PATH}}, or set eval.folder"
            ) from None
        for number, row in enumerate(rows):
            yield Record(row | {"_subset": subset}, f"{place}, row {number}")
