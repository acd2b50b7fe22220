"""A whole study: every run that is not finished, then evaluation and the report."""

import os
from functools import partial
from pathlib import Path

from ..common.errors import UserError
from ..common.files import Unreadable, read_json
from ..common.progress import note
from ..data_mix.ledger import LEDGER_VERSION
from ..train.record import saved_steps
from .evaluation import evaluate_study, lacks_scores
from .plan import StudyData, prepare_study
from .report import write_report
from .retraining import refuse_second_trunk
from .routing import analyse_routing, run_routes
from .runs import Run, run_mixture, run_record, run_state, study_runs, trunk_of
from .study import Study


def run_study(study: Study) -> Path | None:
    """Do all that the study still needs, and return the report's path (under torchrun, on rank 0).

    If a run diverges the others go on, and `Diverged` is raised after the report is written.
    """
    runs = study_runs(study)
    begun = all(run.folder.exists() for run in runs) and "TORCHELASTIC_RUN_ID" not in os.environ
    data = prepare_study(study) if begun else None
    if data and all(_is_scored(study, data, run) and _is_accounted(study, data, run) for run in runs):
        note(f"0 of {len(runs)} runs to train")  # which needs neither torch nor a free GPU
    else:
        from .training import train_study

        if not (data := train_study(study, partial(_runs_to_train, study))):
            return None
    evaluate_study(study, data)
    analyse_routing(study, data)
    report = write_report(study, data)
    if failed := [run.label for run in runs if run_state(study, data, run) == "failed"]:
        from ..train.monitor import raise_if_diverged

        raise_if_diverged(failed, report)
    return report


def runs_left(study: Study, data: StudyData, trunks: bool = False) -> list[Run]:
    """The runs that need training, or the trunks that these still need. Refuses any that cannot go on."""
    for run in study_runs(study, trunks=True) + study_runs(study):
        run_record(study, data, run).refuse_if_stale()
    left = [run for run in study_runs(study) if not _is_whole(study, data, run)]
    needed = {trunk_of(study, run) for run in left if not saved_steps(run.folder)}
    lacking = [
        trunk
        for trunk in study_runs(study, trunks=True)
        if trunk in needed and not _can_load(trunk, study.branch_step)
    ]
    for trunk in lacking:
        refuse_second_trunk(study, data, trunk)
    return lacking if trunks else left


def _runs_to_train(study: Study, data: StudyData) -> list[Run]:
    left = runs_left(study, data)
    for trunk in study_runs(study, trunks=True):
        if (record := run_record(study, data, trunk)).state() == "failed":
            record.mark("unfinished")  # its first arm tries it again
    note(f"{len(left)} of {len(study_runs(study))} runs to train")
    return left


def _is_whole(study: Study, data: StudyData, run: Run) -> bool:
    """A finished run may lose its checkpoints, to free the disk, once nothing more is asked of it."""
    return _is_accounted(study, data, run) and (
        _is_scored(study, data, run) or _can_load(run, study.train.steps)
    )


def _is_accounted(study: Study, data: StudyData, run: Run) -> bool:
    """Whether the run is finished, and its ledger needs no writing."""
    if run_state(study, data, run) != "finished":
        return False
    saved = saved_steps(run.folder)
    try:
        ledger = read_json(run.ledger, LEDGER_VERSION)
    except Unreadable as error:
        if saved or not run.ledger.exists():
            return False
        raise UserError(
            f"{error}, and the run keeps no checkpoint. Restore this file, or delete it to train again"
        ) from error
    if study.train.steps in saved:  # from which the ledger can be written again
        mixture = run_mixture(data, run)
        return ledger == mixture.account(mixture.totals)
    return True


def _can_load(run: Run, step: int) -> bool:
    if step not in saved_steps(run.folder):
        return False
    from ..train.checkpoints import Checkpoint, Checkpoints  # which imports torch

    try:
        Checkpoint.open(Checkpoints(run.folder).path(step))
    except Unreadable:
        return False
    return True


def _is_scored(study: Study, data: StudyData, run: Run) -> bool:
    routed = study.model_configs[run.model].experts and data.corpus.held_out
    return not lacks_scores(study, data, run) and not (routed and run_routes(study, data, run) is None)
