"""What `moemix eval` does with a study, and with a Hugging Face model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.files import refuse_overwrite
from ..common.parts import stamp
from ..common.progress import note
from ..common.settings import from_options
from ..eval.grading import check_graders
from ..eval.settings import EvalSettings
from ..eval.summary import Row, print_rows, score_rows, write_rows
from ..eval.tasks.items import load_benchmarks
from ..eval.tasks.reading import task_files
from .evaluation import ScoreFiles, evaluate_checkpoints
from .plan import prepare_study
from .runs import Run, find_run, study_runs
from .study import Study


def with_options(settings: EvalSettings, tasks: Sequence[str], **options: Any) -> EvalSettings:
    """The settings, changed by what was given on the command line. A task is `NAME` or `NAME=SOURCE`."""
    changes = {name: value for name, value in options.items() if value}
    if tasks:
        listed = {task.name: task for task in settings.tasks}
        pairs = (task.partition("=") for task in tasks)
        changes["tasks"] = [
            dict(listed.get(name, {"name": name})) | {"source": source} if source else listed.get(name, name)
            for name, _, source in pairs
        ]
    return from_options(EvalSettings, dict(settings) | changes)


def choose_runs(study: Study, arm: str | None, seed: int | None, model: str | None) -> list[Run]:
    """The runs that match all that is given."""
    find_run(study, arm, seed, model)  # refuses an unknown name
    if seed not in (None, *study.seeds):
        raise UserError(f"the study has no seed {seed}; it has {study.seeds}")
    runs = study_runs(study) + (study_runs(study, trunks=True) if arm else [])
    return [
        run
        for run in runs
        if arm in (None, run.arm) and seed in (None, run.seed) and model in (None, run.model)
    ]


def eval_runs(study: Study, runs: Sequence[Run], steps: Sequence[int], every: bool, out: Path | None) -> None:
    """Score the runs' checkpoints, print the table, and write `scores.csv`, which also holds every group."""
    table = _table_file(out or study.out, study.eval)
    rows: list[Row] = []
    for run, step, sets in evaluate_checkpoints(study, prepare_study(study), runs, steps, every):
        about = {"run": run.label, "step": step, "tokens": step * study.train.step_tokens}
        rows += [row for scores in sets for row in score_rows(scores, **about)]
    if not rows:
        raise UserError(
            f"{study.out}: has nothing to score; it needs a trained run, and held-out text or tasks"
        )
    print_rows([row for row in rows if not row["group"] or len(runs) == 1])
    _save(rows, table)


def eval_hf(name: str, settings: EvalSettings, out: Path | None) -> None:
    """Score a Hugging Face model and print the table. `out` keeps each task's scores for reuse."""
    if not settings.tasks:
        raise UserError(
            f"{name}: is no study file (.yaml), so name a task for this model, as in --task gsm8k"
        )
    benchmarks = load_benchmarks(settings)
    check_graders(benchmarks)
    table = out and _table_file(out, settings)

    from ..eval.evaluate import evaluate_benchmark
    from ..eval.hugging_face import hf_files, load_hf_model

    model = load_hf_model(name)
    if out:
        files = ScoreFiles(out, list(map(stamp, hf_files(name))), benchmarks, {})
        sets = files.complete(lambda: model, evaluate_benchmark)
    else:
        sets = [evaluate_benchmark(model, benchmark) for benchmark in benchmarks]
    print_rows(rows := [row for scores in sets for row in score_rows(scores)])
    if table:
        _save(rows, table)


def _table_file(folder: Path, settings: EvalSettings) -> Path:
    folder.mkdir(parents=True, exist_ok=True)  # fails now, and not after the work
    refuse_overwrite(task_files(settings), [folder / "scores.csv"])
    return folder / "scores.csv"


def _save(rows: list[Row], table: Path) -> None:
    write_rows(rows, table)
    note(f"Scores: {table}")
