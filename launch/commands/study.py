"""`study`, `train`, `runs`, `saved`, `export` and `demo`."""

from pathlib import Path
from typing import Annotated

import typer

from .arguments import Overrides, StudyFile

app = typer.Typer()

ArmOption = Annotated[str | None, typer.Option(help="Default: the baseline.")]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**31 - 1, help="Default: the first.")]
ModelOption = Annotated[str | None, typer.Option(help="One of `models`. Default: the first.")]


@app.command()
def study(file: StudyFile, overrides: Overrides = None) -> None:
    """Prepare, train, evaluate and report. Run again, it goes on where it stopped."""
    from ..study import load_study

    loaded = load_study(file, overrides)

    from ..runner import run_study

    run_study(loaded)


@app.command()
def train(
    file: StudyFile,
    overrides: Overrides = None,
    arm: ArmOption = None,
    seed: SeedOption = None,
    model: ModelOption = None,
) -> None:
    """Train or resume one run, alone or under torchrun."""
    from ..runs import find_run
    from ..study import load_study

    loaded = load_study(file, overrides)
    run = find_run(loaded, arm, seed, model)

    from ..training import train_run

    train_run(loaded, run)


@app.command()
def runs(
    file: StudyFile,
    overrides: Overrides = None,
    trunks: Annotated[
        bool, typer.Option("--trunks", help="List the runs that the arms branch from.")
    ] = False,
    left: Annotated[bool, typer.Option("--left", help="List only those that need training.")] = False,
) -> None:
    """List the runs, each as its arguments to `moemix train`."""
    from ..runs import study_runs
    from ..study import load_study

    study = load_study(file, overrides)
    chosen = study_runs(study, trunks)
    if left:
        from ..plan import prepare_study
        from ..runner import runs_left

        chosen = runs_left(study, prepare_study(study), trunks)
    for run in chosen:
        print(*run.arguments)


@app.command()
def saved(
    file: StudyFile,
    overrides: Overrides = None,
    arm: ArmOption = None,
    seed: SeedOption = None,
    model: ModelOption = None,
) -> None:
    """Print the step of a run's last checkpoint, or else of its trunk's, or else 0."""
    from ..runs import find_run, saved_step
    from ..study import load_study

    loaded = load_study(file, overrides)
    print(saved_step(loaded, find_run(loaded, arm, seed, model)))


@app.command()
def export(
    file: StudyFile,
    out: Annotated[Path, typer.Option(help="A new folder, or with --blend, a file.")],
    overrides: Overrides = None,
    arm: ArmOption = None,
    seed: SeedOption = None,
    model: ModelOption = None,
    step: Annotated[int | None, typer.Option(help="Default: the end of training.")] = None,
    blend: Annotated[bool, typer.Option("--blend", help="Write the arm's Megatron data blend.")] = False,
) -> None:
    """Write a run as a Hugging Face model, or an arm as a Megatron data blend."""
    from ..export import export_blend, export_model
    from ..runs import find_run
    from ..study import load_study

    loaded = load_study(file, overrides)
    run = find_run(loaded, arm, seed, model)
    if blend and step is not None:
        raise typer.BadParameter("a blend is the same at every step", param_hint="--step")
    if blend:
        export_blend(loaded, run, out)
    else:
        export_model(loaded, run, out, step)
    print(out)


@app.command()
def demo(
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="The folder for the corpus, study file and results.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Run a small study on text that came with Python and its packages."""
    from ..demo import write_demo

    study(write_demo(out), overrides)
