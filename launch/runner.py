"""A whole study: every run that is not finished, then evaluation and the report."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..common.files import Unreadable, read_json
from ..common.progress import note
from ..data_mix.ledger import LEDGER_VERSION
from ..train.loop import train
from ..train.monitor import Diverged, raise_if_diverged
from ..train.world import World, join_world
from .evaluation import check_tasks, evaluate_study, lacks_scores
from .gpus import claim_free_gpus, spread
from .plan import StudyData, prepare_study
from .report import write_report
from .routing import analyse_routing, run_routes
from .runs import Run, checkpoint_steps, run_mixture, run_record, run_state, study_runs
from .study import Study
from .training import checked_data, make_job, run_folders


def run_study(study: Study) -> Path | None:
    """Do all that the study still needs, and return the report's path (under torchrun, on rank 0).

    If a run diverges the others go on, and `Diverged` is raised after the report is written.
    """
    gpus = [] if study.train.device == "cpu" else claim_free_gpus()
    with join_world(study.train.device) as world:
        world.once(lambda: check_tasks(study))
        data = checked_data(study, study_runs(study), world)
        runs = world.once(lambda: _runs_to_train(study, data))
        if len(gpus) > 1:
            spread(partial(_train_alone, study), runs, gpus)
        else:
            unchecked = run_folders(study)
            for run in runs:
                _train(study, data, run, world, unchecked)
    if not world.leader:
        return None
    evaluate_study(study, data)
    analyse_routing(study, data)
    report = write_report(study, data)
    raise_if_diverged([run.label for run in runs if run_state(study, data, run) == "failed"], report)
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
    try:
        ledger = read_json(run.ledger, LEDGER_VERSION)
    except Unreadable:
        return False
    if study.train.steps in checkpoint_steps(run):  # from which the ledger can be written again
        mixture = run_mixture(data, run)
        return ledger == mixture.account(mixture.totals)
    routed = study.model_configs[run.model].experts and data.corpus.held_out
    return not lacks_scores(study, data, run) and not (routed and run_routes(study, data, run) is None)


def _train(study: Study, data: StudyData, run: Run, world: World, unchecked: Iterator[Path]) -> None:
    try:
        train(make_job(study, data, run, world, unchecked), world)
    except Diverged as divergence:
        note(str(divergence))


def _train_alone(study: Study, run: Run) -> None:
    with join_world(study.train.device) as world:
        _train(study, prepare_study(study), run, world, run_folders(study))
