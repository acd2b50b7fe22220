"""Any kind of source as a list of parts, each of which becomes one shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os.path import relpath
from pathlib import Path
from typing import Any, TypeVar

from xxhash import xxh3_64_intdigest

from ..common.errors import UserError
from ..common.files import digest, file_hash
from ..common.formats import PROSE_SUFFIXES, RECORD_SUFFIXES, suffix
from ..common.parts import PART_BYTES, Part, split_files, stamp
from ..common.progress import note
from ..common.records import ABOUT, Record, find_files
from .hub import HubPart, hub_parts, pinned
from .shards import Index
from .sources import Source
from .stored import Stored

MEGATRON = (".bin", ".idx")
MEGATRON_DOCUMENTS = 2**18
SLOW_TO_HASH = 2**32  # bytes
Item = TypeVar("Item")


@dataclass(frozen=True)
class MegatronPart:
    """Documents first..stop of existing Megatron data."""

    prefix: Path
    first: int
    stop: int
    size: int
    key: str


AnyPart = Part | HubPart | MegatronPart


class Content(Stored):
    """The hash of a part's files, kept under their stamps so that they are read for it only once."""

    hash: str


def content_file(part: Part, folder: Path) -> Path:
    return folder / "sources" / f"{digest(part.stamps)}.json"


def hash_content(part: Part, folder: Path) -> str:
    if not (stored := content_file(part, folder)).exists():
        hashes = []
        for path in filter(Path.is_file, part.files):  # a pipe would never end, and its reader refuses it
            if (size := path.stat().st_size) > SLOW_TO_HASH:
                note(f"Hashing {path} ({size / 1e9:,.0f} GB), once")
            hashes.append(file_hash(path))
        part.check_unchanged()
        Content(hash=digest(hashes)).write(stored)
    return Content.read(stored, stored).hash


def content_key(part: AnyPart, source: Source, folder: Path) -> str:
    """A name for all that decides a part's documents. It outlasts moving or touching a file."""
    if not isinstance(part, Part):
        return digest([part.key, source.text_field, source.group_field])
    # A suffix decides how a file is read, and its path in the source may be its group.
    names = [(suffix(file), source.group_field and relpath(file, source.source)) for file in part.files]
    return digest([hash_content(part, folder), part.span, names, source.text_field, source.group_field])


def source_files(source: Source) -> list[Path]:
    path = source.source
    return find_files(f"{path}.idx" if source.kind == "megatron" and not path.endswith(MEGATRON) else path)


def _prefixes(files: list[Path]) -> list[Path]:
    """The Megatron prefixes among the files, of which there may be no others but Megatron's own."""
    prefixes = {file.with_suffix("") for file in files if file.suffix in MEGATRON}
    for file in files if prefixes else ():
        if (
            file.suffix not in MEGATRON
            and not ABOUT.fullmatch(file.name)
            and prefixes.isdisjoint(file.parents)
        ):
            raise _mixed(file, f"Megatron data such as {min(prefixes).name}", "*.idx")
    return sorted(prefixes)


def _refuse_strays(files: list[Path]) -> None:
    """A dataset's scripts, checksums and half-finished downloads would be trained on as text."""
    if dataset := next((file for file in files if suffix(file) in RECORD_SUFFIXES), None):
        for file in files:
            if suffix(file) not in (*RECORD_SUFFIXES, *filter(None, PROSE_SUFFIXES)):
                raise _mixed(file, f"record files such as {dataset.name}", f"*{dataset.suffix}")


def _mixed(file: Path, among: str, pattern: str) -> UserError:
    return UserError(f"{file}: lies among {among}; move it, or name the data with a glob such as {pattern}")


def _stamps(prefix: Path) -> list[Any]:
    return [stamp(Path(f"{prefix}{ending}")) for ending in MEGATRON]


def source_state(source: Source, folder: Path) -> Any:
    """What changes whenever the source's documents may have. It opens no data and asks no server."""
    content: list[Any]
    if source.kind == "hub":
        content = [source.subset, source.split, (pin := pinned(source, folder)) and pin.model_dump()]
    elif folder.resolve().is_relative_to(Path(source.source).resolve()):
        raise UserError(
            f"{source.source}: holds the study's own output; give the sources a folder of their own"
        )
    else:
        files = source_files(source)
        content = [*map(_stamps, _prefixes(files))] or [*map(stamp, files)]
    return [content, source.text_field, source.group_field, source.max_tokens]


def source_parts(source: Source, folder: Path) -> Sequence[AnyPart]:
    """In the source's own order or, with `max_tokens`, in a seeded one."""
    order = shuffled if source.max_tokens else list
    if source.kind == "hub":
        return order(hub_parts(source, folder))
    files = source_files(source)
    if not (prefixes := _prefixes(files)):
        _refuse_strays(files)
        return order(split_files(order(files), PART_BYTES))
    if source.text_field or source.group_field:
        raise UserError(f"{source.source}: Megatron data has no fields, so remove text_field and group_field")
    return order([part for prefix in prefixes for part in _megatron_parts(prefix)])


def _megatron_parts(prefix: Path) -> Iterator[MegatronPart]:
    count, stamps = len(Index.open(prefix)), _stamps(prefix)
    for first in range(0, count, MEGATRON_DOCUMENTS):
        stop = min(first + MEGATRON_DOCUMENTS, count)
        yield MegatronPart(
            prefix, first, stop, stamps[0].size * (stop - first) // count, digest([stamps, first, stop])
        )


def shuffled(items: Sequence[Item]) -> list[Item]:
    """A fixed order that no library's version can change."""
    return [items[index] for index in sorted(range(len(items)), key=lambda i: xxh3_64_intdigest(b"%d" % i))]


def read_documents(part: Part | HubPart, source: Source) -> Iterator[tuple[str, int, int, int]]:
    """Each text, its UTF-8 size, its hash, and the rank that decides whether it is held out."""
    files = set(map(str, part.files)) if isinstance(part, Part) else set()
    for record in part.records():
        text = record.text(source.text_field)
        content = text.encode()
        rank = text_hash = xxh3_64_intdigest(content.strip())
        if source.group_field:
            group = _group(record, source.group_field)
            if group in files:  # a text file's `path`, which must not change when the source moves
                group = relpath(group, source.source)
            rank = xxh3_64_intdigest(group.encode(errors="surrogatepass"))
        yield text, len(content), text_hash, rank


def _group(record: Record, field: str) -> str:
    """The value of a field, or of one inside another, as in `metadata.repo`."""
    value: Any = record.fields
    for name in [field] if record.key(field) else field.split("."):
        key = Record(value, "").key(name) if isinstance(value, dict) else None
        value = value[key] if key else None
    if value in (None, ""):
        raise UserError(f"{record.place}: has no value for group_field {field!r}; it has {record.names()}")
    return str(value)
