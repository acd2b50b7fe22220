"""`moemix perturb` and `moemix instructions`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .arguments import Workers
from .llm_options import EstimateOnly, with_llm_options

app = typer.Typer()
Seed = Annotated[int, typer.Option(min=0)]


@app.command()
@with_llm_options
def perturb(
    kind: Annotated[str, typer.Argument(metavar="KIND")],
    source: Annotated[
        str, typer.Argument(metavar="IN", help="Records or source files: a file, folder or glob.")
    ],
    out: Annotated[Path, typer.Option(help="JSONL or, from source files, a file or a new folder.")],
    seed: Seed = 0,
    tokenizer: Annotated[str | None, typer.Option(help="A Hub name or tokenizer.json, to count ρ.")] = None,
    language: Annotated[str | None, typer.Option(help="The language, in place of the records' own.")] = None,
    workers: Workers = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    estimate: EstimateOnly = False,
    llm: Any = None,
) -> None:
    """Change one property of the code in each sample.

    KIND by rule: strip-whitespace, rename-variables, keywords-nonsense, keywords-foreign, remove-comments,
    swap-comments-local, swap-comments-global.

    KIND by a language model: enhance-comments, mislead-comments, pseudocode, flowchart, steps,
    imaginary-language.
    """
    from ...code_data.perturb import files
    from ...code_data.perturb.kinds import RULES
    from ...common.progress import note
    from ..perturbing import make_job

    job = make_job(kind, seed, tokenizer, language)
    if estimate:
        print("A rule sends no requests" if job.kind in RULES else files.estimate(job, source, out, llm))
        return
    summary = files.perturb_files(job, source, out, llm, workers)
    print(json.dumps(summary.as_json(), indent=1) if as_json else summary)
    if not summary.changed:
        note(f"No sample changed, so {out} holds the original data")


@app.command()
@with_llm_options
def instructions(
    code: Annotated[str, typer.Option(metavar="IN", help="Programming tasks. Their answers are not used.")],
    prose: Annotated[str, typer.Option(metavar="IN", help="General instructions, with answers.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets code.jsonl, prose.jsonl and report.json.")],
    size: Annotated[
        int | None, typer.Option(min=10, help="Samples in each set.  [default: one a task]")
    ] = None,
    seed: Seed = 0,
    estimate: EstimateOnly = False,
    llm: Any = None,
) -> None:
    """Build two instruction sets of one size: answered in ten programming languages, and in prose."""
    from ...code_data.instructions import build_sets, estimate_sets
    from ...common.errors import UserError

    if not llm:
        raise UserError("the answers are written by a language model: name one with --server and --model")
    if estimate:
        print(estimate_sets(code, prose, out, llm, size, seed))
    else:
        print(json.dumps(build_sets(code, prose, out, llm, size, seed), indent=1))
