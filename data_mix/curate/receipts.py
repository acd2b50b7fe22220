"""A piece of work is done once it has a receipt, which holds the hashes of its files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from ...common.files import Unreadable, file_hash, read_json, write_json
from ...common.progress import progress
from .tally import VERSION

Task = TypeVar("Task")


def write_receipt(path: Path, files: Iterable[Path]) -> None:
    hashes = {str(file.relative_to(path.parent)): file_hash(file) for file in files}
    write_json(path, {"files": hashes}, VERSION)


def undone(tasks: Mapping[Path, Task]) -> list[Task]:
    """Of tasks by their receipts, those never done, and those whose files are lost or changed."""
    found, done = [path for path in tasks if path.exists()], set()
    with progress("Checking", "parts", len(found)) as advance:
        for path in found:
            if _holds(path):
                done.add(path)
            advance(1)
    return [task for path, task in tasks.items() if path not in done]


def _holds(receipt: Path) -> bool:
    try:
        files = read_json(receipt, VERSION)["files"]
        return all(file_hash(receipt.parent / name) == stored for name, stored in files.items())
    except (Unreadable, FileNotFoundError):
        return False
