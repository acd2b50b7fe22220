"""`moemix curate`."""

from pathlib import Path
from typing import Annotated

import typer

from .arguments import TextField, Workers

app = typer.Typer()


@app.command()
def curate(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="IN...", help="Files, folders or globs. books=PATH names the domain."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a folder a domain, and report.json.")],
    benchmark: Annotated[
        list[str] | None,
        typer.Option(help="Drop documents that repeat its items: a study file, a task or a record file."),
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A pattern, as in .gitignore.")] = None,
    text_field: TextField = None,
    settings: Annotated[
        Path | None, typer.Option(help="A YAML file of rules, limits and the executor.")
    ] = None,
    workers: Workers = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier curation in DIR.")
    ] = False,
) -> None:
    """Sort raw files into domains, filter them, and remove duplicates and benchmark items."""
    from ...common.errors import require
    from ...common.syntax import require_parsers

    require("curate", "lxml", "pathspec", "pycld2")
    require_parsers("curate")

    from ...common.progress import note
    from ...common.settings import load_settings
    from ...data_mix.curate.pipeline import REPORT, curate
    from ...data_mix.curate.settings import CurateSettings
    from ...data_mix.curate.summary import describe
    from ..contamination import load_benchmarks

    chosen = load_settings(CurateSettings, settings) if settings else CurateSettings()
    changes = {
        "exclude": [*chosen.exclude, *(exclude or ())],
        "text_field": text_field or chosen.text_field,
        "executor": chosen.executor.model_copy(update={"workers": workers or chosen.executor.workers}),
    }
    report = curate(
        inputs, out, chosen.model_copy(update=changes), load_benchmarks(benchmark or ()), overwrite
    )
    print(describe(report))
    note(f"\nExamples of each reason are in {out / REPORT}")
