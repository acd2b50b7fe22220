"""`run.json`: all that decides a run's result, and how far the run has come."""

import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..common.errors import UserError
from ..common.files import Unreadable, digest, read_json, write_json

VERSION = 1
RECORD = "run.json"
SHOWN_CHANGES = 6
PACKAGES = ("moemix", "torch", "numpy", "tokenizers")

State = Literal["missing", "unfinished", "finished", "failed", "stale"]


class _Content(BaseModel, defer_build=True):
    identity: str
    state: Literal["unfinished", "finished", "failed"]
    error: str | None
    weights: str | None
    settings: dict[str, Any]
    precision: str | None
    engines: list[str]
    versions: dict[str, str]


def read_record(folder: Path) -> dict[str, Any]:
    try:
        content = read_json(folder / RECORD, VERSION)
        if _Content.model_validate(content).identity == digest(content["settings"]):
            return content
        fault = f"{folder / RECORD}: its settings were changed after the run began"
    except ValidationError:
        fault = f"{folder / RECORD}: is not a run's record"
    except Unreadable as error:
        fault = str(error)
    raise Unreadable(f"{fault}. Restore this file, or delete {folder} to train that run again")


def saved_steps(folder: Path) -> list[int]:
    """The steps of a run's checkpoints."""
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-" + "[0-9]" * 8))


def _has_work(folder: Path, state: str | None) -> bool:
    """A run that ended before its first checkpoint has left nothing to lose."""
    return state == "finished" or bool(saved_steps(folder))


def refuse_other_precision(folders: Iterable[Path], precision: str) -> None:
    """`auto` differs between machines, which must not pass for an effect of the data."""
    for folder in folders:
        stored = read_record(folder) if (folder / RECORD).exists() else {}
        if (other := stored.get("precision")) and other != precision and _has_work(folder, stored["state"]):
            raise UserError(
                f"{folder}: was trained in {other}, and here the precision would be {precision}. "
                "Go on on the same kind of machine, or begin again with another out=FOLDER"
            )


@dataclass(frozen=True)
class Record:
    folder: Path
    settings: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.folder / RECORD

    @property
    def identity(self) -> str:
        return digest(self.settings)

    def state(self) -> State:
        stored = read_record(self.folder) if self.path.exists() else {}
        if stored.get("identity") == self.identity:
            return stored["state"]
        return "stale" if _has_work(self.folder, stored.get("state")) else "missing"

    def refuse_if_stale(self) -> None:
        if self.state() != "stale":
            return
        changes = list(_changes(read_record(self.folder)["settings"], self.settings))
        if len(changes) > SHOWN_CHANGES:
            changes[SHOWN_CHANGES:] = [f"and {len(changes) - SHOWN_CHANGES} more"]
        raise UserError(
            "\n  ".join([f"{self.folder}: holds a run with other settings:", *changes])
            + "\nUndo the change, or keep both with another out=FOLDER, or delete that run."
        )

    def mark(
        self,
        state: State,
        engine: str | None = None,
        error: str | None = None,
        precision: str | None = None,
        weights: str | None = None,
    ) -> None:
        """`engine` joins those that have trained a part of this run. `weights` names its last checkpoint."""
        earlier = read_record(self.folder) if self.state() != "missing" else {}
        content = {
            "identity": self.identity,
            "state": state,
            "error": error,
            "weights": weights,
            "settings": self.settings,
            "precision": precision or earlier.get("precision"),
            "engines": list(dict.fromkeys(filter(None, [*earlier.get("engines", ()), engine]))),
            "versions": earlier.get("versions")
            or {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        }
        if content != earlier:
            write_json(self.path, content, VERSION)


def _changes(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from _changes(old.get(key), new.get(key), f"{place}.{key}")
    elif digest(old) != digest(new):
        yield f"{place[1:]} was {old!s:.60}, and is now {new!s:.60}"
