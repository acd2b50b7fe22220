"""Steps trained a second time may round otherwise, so nothing may rest on both trainings."""

from ..common.errors import UserError
from ..common.files import remove
from ..train.record import RECORD, has_work, read_record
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
    """Its arms are found on the disk, as one that the study file leaves out today may come back."""
    shared, arms = run_record(study, data, trunk).settings | {"mixture": None}, trunk.folder.parent.parent
    for folder in sorted(path.parent for path in arms.glob(f"*/{trunk.folder.name}/{RECORD}")):
        if folder == trunk.folder:
            continue
        stored = read_record(folder)
        if stored["settings"] | {"mixture": None} == shared and has_work(folder, stored["state"]):
            raise UserError(
                f"{trunk.folder}: has lost the checkpoint that {folder} branched from. Trained again it "
                "may differ by rounding, and then the seed's arms would not be paired. "
                f"Restore it, or delete {arms / '*' / trunk.folder.name} to train this seed again"
            )
