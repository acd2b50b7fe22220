"""Which files to read, in batches that a worker can take on its own."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from ...common.errors import UserError
from ...common.files import expand_home
from ...common.formats import COMPRESSED, RECORD_SUFFIXES, TEXT_FIELDS, layout, read_file, suffix
from ...common.parts import PART_BYTES, Part, gather_files, split_files, stamp
from ...common.records import ABOUT, LITTER, find_files
from ...common.syntax import language_of_path
from .credentials import is_secret_file
from .documents import kind_of_path
from .tally import Tally

MANIFESTS = {"package.json", "pyproject.toml", "Cargo.toml", "go.mod", "pom.xml", "CMakeLists.txt"}
SMALL_INPUT = 2**28  # below this, smaller parts keep more cores busy
Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


@dataclass(frozen=True)
class Batch:
    part: Part
    base: Path  # origins are written from here
    domain: str | None  # as the user named it
    holds: str  # "records", "files" (a document each), or "tree" (files of a source tree)


def split_input(argument: str | Path) -> tuple[str | None, Path]:
    """`books=PATH` as its domain and path. A path that exists is never split."""
    if not argument:  # as from a shell variable that is not set; it would mean the working directory
        raise UserError("an input is empty; name a file, folder or glob")
    named = None if os.path.lexists(argument) else re.fullmatch(r"([^\W_][\w+-]{0,63})=(.+)", str(argument))
    domain, path = named.groups() if named else (None, argument)
    return domain and domain.lower(), Path(os.path.abspath(expand_home(path)))  # noqa: PTH100


def find_batches(
    inputs: Sequence[tuple[str | None, Path]], exclude: Sequence[str], text_field: str | None,
    is_output: Callable[[Path], bool], tally: Tally,
) -> list[Batch]:  # fmt: skip
    """The batches in order of precedence among duplicates: named inputs first. Skips go to `tally`."""
    try:
        excluded = GitIgnoreSpec.from_lines(exclude)
    except ValueError as error:
        raise UserError(f"exclude: {error}") from None
    found: dict[tuple[Path, str | None, str], list[Path]] = {}
    for domain, top in sorted(inputs, key=lambda given: given[0] is None):
        base = next(parent for parent in (*top.parents, top) if parent.exists())
        for path, verdict in _walk(top, top if top.is_dir() else base, excluded, text_field, is_output):
            if verdict in ("records", "files", "tree"):
                found.setdefault((base, domain, verdict), []).append(path)
            else:
                tally.skip(verdict, origin(path, base))
    stamps = {path: stamp(path) for paths in found.values() for path in paths}
    size = PART_BYTES // 8 if sum(state.size for state in stamps.values()) < SMALL_INPUT else PART_BYTES
    return [
        Batch(part, base, domain, holds)
        for (base, domain, holds), paths in found.items()
        for part in (
            split_files(paths, size)
            if holds == "records"
            else gather_files(((path, stamps[path]) for path in paths), size)
        )
    ]


def origin(path: Path | str, base: Path) -> str:
    """A path or place as it is written in outputs, without the folders above the input."""
    return str(path).removeprefix(f"{base}/").encode(errors="replace").decode()


def _walk(
    top: Path, root: Path, excluded: GitIgnoreSpec, text_field: str | None, is_output: Callable[[Path], bool]
) -> Iterator[tuple[Path, str]]:
    """Each file with what it holds or why it is skipped, and each folder that is not entered."""
    matches = None if top.is_dir() else set(find_files(top))
    if matches == {top}:
        yield (
            top,
            "excluded" if excluded.match_file(top.name) else _verdict(top, False, text_field, named=True),
        )
        return
    # A glob's files pass the same checks as a folder's.
    wanted = matches and matches | {folder for path in matches for folder in path.parents}
    top = root
    stack = [(top, False, _outer_ignores(top))]
    while stack:
        folder, in_tree, ignores = stack.pop()
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        in_tree = in_tree or any(
            entry.name in MANIFESTS or (language_of_path(entry.name) and entry.is_file()) for entry in entries
        )
        ignores += _ignores_in(folder)
        below = []
        for entry in entries:
            path, is_folder = Path(entry.path), entry.is_dir()
            if is_output(path) or (wanted and path not in wanted):
                continue
            if entry.name.startswith(".") or entry.name in LITTER:
                yield path, "hidden"
            elif _matches(((top, excluded),), path, is_folder):
                yield path, "excluded"
            elif in_tree and _matches(ignores, path, is_folder):
                yield path, "gitignored"
            # A link can lead anywhere. Only datasets' links are followed: the Hub's cache is made of them.
            elif entry.is_symlink() and (in_tree or suffix(path) not in RECORD_SUFFIXES):
                yield path, "link"
            elif is_folder:
                below.append((path, in_tree, ignores))
            else:
                yield path, _verdict(path, in_tree, text_field) if entry.is_file() else "other_file"
        stack += reversed(below)


def _verdict(path: Path, in_tree: bool, text_field: str | None, named: bool = False) -> str:
    if is_secret_file(path.name):
        return "secret_file"
    if kind := kind_of_path(path.name):
        return kind if kind == "other_language" else "tree" if in_tree else "files"
    is_text = suffix(path) == ".txt" or (not suffix(path) and path.suffix.lower() in COMPRESSED)
    if not is_text and suffix(path) not in RECORD_SUFFIXES:
        return "records" if not in_tree and _holds_records(path, text_field) else "other_file"
    if (ABOUT.fullmatch(path.name) and not named) or (in_tree and is_text):
        return "data_file"
    return _by_first_record(path, text_field) if in_tree else "records"


def _holds_records(path: Path, text_field: str | None) -> bool:
    """Of a file with no known suffix, such as part-00000."""
    with suppress(UserError):
        return layout(path)[0] != "text" and _by_first_record(path, text_field) == "records"
    return False


def _by_first_record(path: Path, text_field: str | None) -> str:
    """Tells a dataset from a source tree's settings and fixtures."""
    try:
        record = next(read_file(path), None)
    except UserError:
        return "broken_data_file"
    # A list of strings reads as records of text too, and in a source tree it is never a dataset.
    if record is None or (path.suffix == ".json" and len(record.fields) == 1):
        return "data_file"
    key = record.key(text_field) if text_field else record.key(*TEXT_FIELDS)
    return "records" if key and isinstance(record.fields[key], str) else "data_file"


def _ignores_in(folder: Path) -> Ignores:
    file = folder / ".gitignore"
    if not file.is_file():
        return ()
    patterns: list[Any] = []
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        with suppress(ValueError):  # git passes over a malformed pattern too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return ((folder, GitIgnoreSpec(patterns)),)


def _outer_ignores(top: Path) -> Ignores:
    """The rules of the repository around `top`, unless they ignore `top` itself, which was asked for."""
    ignores: Ignores = ()
    for folder in (top, *top.parents):
        ignores = ignores if folder == top else _ignores_in(folder) + ignores
        if (folder / ".git").exists():
            return () if _matches(ignores, top, True) else ignores
    return ()


def _matches(ignores: Ignores, path: Path, is_folder: bool) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(str(path)[len(str(folder)) :].lstrip("/") + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
