"""Steps trained a second time may round otherwise, so nothing may rest on both trainings."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.files import remove
from ..train.record import RECORD, Record, read_record, saved_steps
from .evaluation import forget_scores
from .plan import StudyData
from .routing import SUMMARY
from .runs import TRUNK, Run, run_record
from .study import Study


def before_steps(study: Study, data: StudyData, run: Run, done: int) -> None:
    """For a run that is about to train on from step `done`."""
    if run.arm == TRUNK:
        refuse_second_trunk(study, data, run)
    forget_scores(run, done)
    remove(run.folder / SUMMARY)


def refuse_second_trunk(study: Study, data: StudyData, trunk: Run) -> None:
    record = run_record(study, data, trunk)

    def follows(settings: dict[str, Any]) -> bool:
        if settings | {"mixture": None} != record.settings | {"mixture": None}:
            return False
        ours, theirs = record.settings["mixture"], settings["mixture"]
        shares = ours["weights_in_sequences"]["trunk"] == theirs["weights_in_sequences"]["trunk"]
        return bool(shares and ours["pools"].items() <= theirs["pools"].items())

    _refuse_if_followed(record, trunk.folder.parent.parent.glob(f"*/{trunk.folder.name}"), follows)


def before_tuning(stage: Record, _done: int) -> None:
    """As `before_steps`, for a stage of fine-tuning."""

    def follows(settings: dict[str, Any]) -> bool:
        first = settings["stages"][: len(stage.settings["stages"])]
        return settings | {"stages": first} == stage.settings

    _refuse_if_followed(stage, stage.folder.parent.iterdir(), follows)
    remove(stage.folder / "scores")


def _refuse_if_followed(
    record: Record, folders: Iterable[Path], follows: Callable[[dict[str, Any]], bool]
) -> None:
    """The runs are found on the disk, as one that the user's file leaves out today may come back."""
    others = {
        path: read_record(path) for path in folders if path != record.folder and (path / RECORD).exists()
    }
    begun = [
        str(path)
        for path, stored in sorted(others.items())
        if follows(stored["settings"]) and (stored["state"] != "failed" or saved_steps(path))
    ]
    if begun:
        raise UserError(
            f"{record.folder}: has lost the checkpoint that other runs began from. Trained again it may "
            "differ by rounding, and arms would no longer be paired. Restore it, or leave out the arm or "
            "task that needs it, or delete these to train them again:\n  " + "\n  ".join(begun)
        )
