"""`moemix codeio build` and `moemix codeio verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .llm_options import EstimateOnly, with_llm_options

app = typer.Typer()
codeio = typer.Typer(help="Build and check input/output prediction data.", no_args_is_help=True)
app.add_typer(codeio, name="codeio")

Source = Annotated[str, typer.Argument(metavar="IN", help="A file, folder or glob.", show_default=False)]
Workers = Annotated[int | None, typer.Option(min=1, help="Cases run at a time.  [default: one a core]")]


@codeio.command()
def verify(
    source: Source,
    out: Annotated[Path, typer.Option(help="The JSONL file to write.")],
    workers: Workers = None,
) -> None:
    """Run records with refcode, funcname and ios again, and add `verdicts`: whether each pair reproduces."""
    from ...code_data.codeio.verify import verify

    counts = verify(source, out, workers)
    print(
        ", ".join([f"{counts.total():,} pairs", *(f"{n:,} {status}" for status, n in counts.most_common())])
    )


@codeio.command()
@with_llm_options
def build(
    source: Source,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    pairs: Annotated[int, typer.Option(min=2, max=1000, help="The most pairs for a function.")] = 10,
    revisions: Annotated[int, typer.Option(min=0, max=10, help="Rounds of revision.")] = 1,
    drop_wrong: Annotated[bool, typer.Option("--drop-wrong", help="Keep right answers only.")] = False,
    held_out: Annotated[float, typer.Option(min=0, max=1, help="The share of functions held out.")] = 0.05,
    seed: Annotated[int, typer.Option(help="For the input generators.")] = 0,
    workers: Workers = None,
    estimate: EstimateOnly = False,
    llm: Any = None,
) -> None:
    """Make CodeI/O and CodeI/O++ from raw Python. Functions in the unified form need no server."""
    from ...code_data.codeio import build as building

    settings = building.BuildSettings(llm, pairs, revisions, drop_wrong, held_out, seed)
    if estimate:
        print(f"next stage: {building.estimate(source, out, settings, workers)}")
        return
    print(building.describe(building.build(source, out, settings, workers)))
