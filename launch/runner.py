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
from .routing import analyse_routing, run_routes
from .runs import Run, run_mixture, run_record, run_state, study_runs
from .study import Study


def run_study(study: Study) -> Path | None:
    """Do all that the study still needs, and return the report's path (under torchrun, on rank 0).

    If a run diverges the others go on, and `Diverged` is raised after the report is written.
    """
    runs = study_runs(study)
    begun = all(run.folder.exists() for run in runs) and "TORCHELASTIC_RUN_ID" not in os.environ
    data = prepare_study(study) if begun else None
    if data and all(_is_whole(study, data, run) and _is_scored(study, data, run) for run in runs):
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


def _runs_to_train(study: Study, data: StudyData) -> list[Run]:
    runs, trunks = study_runs(study), study_runs(study, trunks=True)
    records = [run_record(study, data, run) for run in trunks + runs]
    for record in records:
        record.refuse_if_stale()
    for trunk in records[: len(trunks)]:
        if trunk.state() == "failed":
            trunk.mark("unfinished")  # its first arm tries it again
    left = [run for run in runs if not _is_whole(study, data, run)]
    note(f"{len(left)} of {len(runs)} runs to train")
    return left


def _is_whole(study: Study, data: StudyData, run: Run) -> bool:
    """A finished run may lose its checkpoints, to free the disk, once nothing more is asked of it."""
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
    return _is_scored(study, data, run)


def _is_scored(study: Study, data: StudyData, run: Run) -> bool:
    routed = study.model_configs[run.model].experts and data.corpus.held_out
    return not lacks_scores(study, data, run) and not (routed and run_routes(study, data, run) is None)
