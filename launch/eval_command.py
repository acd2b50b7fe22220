"""What `moemix eval` does with a study, and with a Hugging Face model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import UserError
from ..common.files import refuse_overwrite, write_text
from ..common.printing import result_console
from ..common.progress import note
from ..common.settings import from_options
from ..eval.grading import check_graders
from ..eval.settings import EvalSettings
from ..eval.summary import Row, score_rows, score_table
from ..eval.tasks.items import load_benchmarks
from ..eval.tasks.reading import task_files
from .evaluation import ScoreFiles, evaluate_checkpoints
from .plan import prepare_study
from .runs import Run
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
    return from_options(EvalSettings, dict(settings) | changes, tasks="task")


def eval_runs(study: Study, runs: Sequence[Run], steps: Sequence[int], every: bool, out: Path | None) -> None:
    """Score the runs' checkpoints, and print the table. `out` gets `scores.csv`, which holds every group."""
    table = out and _table_file(out, study.eval)
    rows: list[Row] = []
    for run, step, sets in evaluate_checkpoints(study, prepare_study(study), runs, steps, every):
        about = {"run": run.label, "step": step, "tokens": step * study.train.step_tokens}
        rows += [row for scores in sets for row in score_rows(scores, **about)]
    if not rows:
        raise UserError(
            f"{study.out}: has nothing to score; it needs a trained run, and held-out text or tasks"
        )
    _show(rows, table, groups=len(runs) == 1)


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
    from ..eval.hugging_face import folder_stamps, load_hf_model, refuse_changed

    before, model = folder_stamps(name), load_hf_model(name)
    if out:
        files = ScoreFiles(out, refuse_changed(name, before), benchmarks, {})
        sets = files.complete(lambda: model, evaluate_benchmark)
    else:
        sets = [evaluate_benchmark(model, benchmark) for benchmark in benchmarks]
    _show([row for scores in sets for row in score_rows(scores)], table)


def _table_file(folder: Path, settings: EvalSettings) -> Path:
    folder.mkdir(parents=True, exist_ok=True)  # fails now, and not after the work
    refuse_overwrite(task_files(settings), [folder / "scores.csv"])
    return folder / "scores.csv"


def _show(rows: list[Row], table: Path | None, groups: bool = True) -> None:
    result_console().print(score_table([row for row in rows if groups or not row["group"]]).terminal())
    if table:
        write_text(table, score_table(rows).csv())
        note(f"Scores: {table}")
