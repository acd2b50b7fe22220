"""`moemix scaffold train`, `score` and `audit`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from ...common.errors import UserError
from .arguments import TextField, Workers

app = typer.Typer()
scaffold = typer.Typer(help="Pick structured maths with a fastText classifier.", no_args_is_help=True)
app.add_typer(scaffold, name="scaffold")


class ListsAfterOptions(TyperCommand):
    """Reads `--positive a b` as `--positive a --positive b`, which is what a shell makes of a glob."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for param in self.params if param.multiple for name in param.opts}
        spelled: list[str] = []
        option = ""
        for argument in args:
            if argument.startswith("-"):
                option = argument.partition("=")[0]
            elif option in lists and spelled[-1] != option:
                spelled.append(option)
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


@scaffold.command(cls=ListsAfterOptions)
def train(
    positive: Annotated[list[str], typer.Option(metavar="F...", help="Code: files, folders or globs.")],
    negative: Annotated[list[str], typer.Option(metavar="F...", help="Text that is not code.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets model.bin and classifier.json.")],
    worked: Annotated[list[str] | None, typer.Option(metavar="F...", help="Your own worked maths.")] = None,
    expository: Annotated[
        list[str] | None, typer.Option(metavar="F...", help="Your own maths that is not worked.")
    ] = None,
    features: Annotated[
        Literal["structure", "plain"], typer.Option(help="plain is the paper's recipe.")
    ] = "structure",
    samples: Annotated[str, typer.Option(metavar="N", help="Documents of each class, at most.")] = "200k",
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
    text_field: TextField = None,
) -> None:
    """Train the classifier, and print its validation figures."""
    from ...common.settings import from_options
    from ...scaffold_classifier.settings import ClassifierSettings
    from ...scaffold_classifier.training import describe, read_texts, train_classifier

    settings = from_options(ClassifierSettings, {"features": features, "samples": samples, "seed": seed})
    if bool(worked) != bool(expository):
        raise UserError(
            "give both --worked and --expository: one alone would only teach what maths looks like"
        )
    texts = [read_texts(files, text_field) for files in (positive, negative, worked, expository) if files]
    maths = (texts[2], texts[3]) if worked else None
    print(describe(train_classifier(texts[0], texts[1], out, settings, maths)))


@scaffold.command()
def score(
    classifier: Annotated[Path, typer.Argument(metavar="DIR", help="Written by `scaffold train`.")],
    inputs: Annotated[list[str], typer.Argument(metavar="IN...", help="Files, folders or globs.")],
    out: Annotated[Path, typer.Option(help="A JSONL file, compressed as its suffix says.")],
    text_field: TextField = None,
    workers: Workers = None,
) -> None:
    """Add `score` to each record, in order. Run again, it goes on where it stopped."""
    from ...scaffold_classifier.classifier import Classifier
    from ...scaffold_classifier.scoring import score_files

    score_files(Classifier(classifier), inputs, out, text_field, workers)


@scaffold.command(cls=ListsAfterOptions)
def audit(
    subject: Annotated[Path, typer.Argument(metavar="DIR|STUDY.yaml", help="A classifier, or a study.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="IN...|key=value...", help="The maths to audit, or a study's overrides."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("audit.html"),
    top: Annotated[float | None, typer.Option(min=0, max=1, help="Pick this share of documents.")] = None,
    tau: Annotated[
        float | None, typer.Option(min=0, max=1, help="Pick from this score up. By default, the validated τ.")
    ] = None,
    benchmark: Annotated[
        list[str] | None,
        typer.Option(help="Count overlap with its items: a study file, a task or a record file."),
    ] = None,
    samples: Annotated[int, typer.Option(min=2, help="Documents to audit, at most.")] = 20_000,
    text_field: TextField = None,
) -> None:
    """Write a page that compares the picked documents with the others."""
    from ...scaffold_classifier.audit import read_documents, write_audit
    from ...scaffold_classifier.classifier import Classifier
    from ..contamination import load_benchmarks

    benchmarks = load_benchmarks(benchmark or ())
    if subject.suffix.lower() in (".yaml", ".yml"):
        from ..scaffolds import audit_study
        from ..study import load_study

        figures = audit_study(load_study(subject, inputs), out, top, tau, benchmarks, samples)
    elif inputs:
        documents = read_documents(inputs, text_field)
        figures = write_audit(Classifier(subject), documents, out, top, tau, benchmarks, samples)
    else:
        raise UserError(f"name the documents to audit: moemix scaffold audit {subject} math.jsonl")
    print("{}: {picked:,} of {audited:,} documents picked at τ = {tau:.10g}".format(out, **figures))
