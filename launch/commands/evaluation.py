"""`eval` and `grade`."""

from pathlib import Path
from typing import Annotated

import typer

from .arguments import Overrides

app = typer.Typer()


@app.command("eval")
def evaluate(
    target: Annotated[
        str, typer.Argument(metavar="STUDY.yaml|MODEL", help="A study, or a Hugging Face folder or Hub name.")
    ],
    overrides: Overrides = None,
    task: Annotated[
        list[str] | None,
        typer.Option(help="A task, NAME=PATH, a dimension or a task's YAML file. Default: the study's."),
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="Holds the tasks' files, in place of the Hub.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Items of each task.")] = None,
    generate: Annotated[
        bool, typer.Option("--generate", help="Also generate answers and grade them.")
    ] = False,
    arm: Annotated[str | None, typer.Option(help="Default: all.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: all.")] = None,
    model: Annotated[str | None, typer.Option(help="One of the study's `models`. Default: all.")] = None,
    step: Annotated[list[int] | None, typer.Option(min=1, help="Default: the end of training.")] = None,
    all_steps: Annotated[bool, typer.Option("--all-steps", help="Every checkpoint that was kept.")] = False,
    out: Annotated[Path | None, typer.Option(help="A folder for the results.")] = None,
) -> None:
    """Score a study's checkpoints, or a Hugging Face model, on held-out text and benchmarks."""
    from ...eval.settings import EvalSettings
    from ..eval_command import eval_hf, eval_runs, with_options
    from ..evaluation import choose_runs
    from ..runs import study_runs
    from ..study import load_study

    options = {"folder": folder, "limit": limit, "generate": generate}
    if target.lower().endswith((".yaml", ".yml")) or Path(target).is_file():
        study = load_study(target, overrides)
        study = study.model_copy(update={"eval": with_options(study.eval, task or (), **options)})
        runs = study_runs(study) + (study_runs(study, trunks=True) if arm else [])
        eval_runs(study, choose_runs(runs, arm=arm, seed=seed, model=model), step or (), all_steps, out)
    elif overrides or arm or seed is not None or model or step or all_steps:
        raise typer.BadParameter("key=value, --arm, --seed, --model and steps apply to a study only")
    else:
        eval_hf(target, with_options(EvalSettings(), task or (), **options), out)


@app.command()
def grade(
    task: Annotated[str, typer.Argument(metavar="gsm8k|math")],
    source: Annotated[str, typer.Argument(metavar="IN", help="Records with `answer` and `response`.")],
    out: Annotated[Path, typer.Option(help="A JSONL file.")],
) -> None:
    """Add `correct` to responses that were made elsewhere."""
    from ...eval.responses import grade_file

    correct, total = grade_file(task, source, out)
    print(f"{correct:,} of {total:,} are correct ({correct / total:.1%})")
