"""A page that shows what a classifier picks, beside what it leaves."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import UserError
from ..common.overlap import BenchmarkIndex
from ..common.pages import COLOURS, figure, inline, svg, write_page
from ..common.progress import progress
from ..common.records import read_records
from ..common.syntax import require_parsers
from . import structure
from .classifier import END, Classifier, input_files
from .measures import MEASURES, holds_code, is_program
from .metrics import auc
from .picking import pick

TEMPLATE = Path(__file__).parent / "templates" / "audit.html"
SAMPLES = 20_000
MAX_SOURCES, FEATURES_SHOWN, EXAMPLES, EXAMPLE_CHARACTERS = 30, 20, 4, 1200


class Document(NamedTuple):
    text: str
    source: str
    place: str


def read_documents(sources: Sequence[str | Path], text_field: str | None = None) -> Iterator[Document]:
    """A record's source is its `source` field, or else its file."""
    for file in input_files(sources):
        for record in read_records(file):
            key = record.key("source")
            yield Document(record.text(text_field), str(record.fields[key] if key else file), record.place)


def write_audit(
    classifier: Classifier,
    documents: Iterable[Document],
    out: Path | str,
    top: float | None = None,
    tau: float | None = None,
    benchmarks: Mapping[str, Sequence[str]] | None = None,
    samples: int = SAMPLES,
) -> dict[str, Any]:
    """Audit a random sample, picked by `top`, by `tau`, or at the validated τ. Returns the page's figures."""
    require_parsers("scaffold")
    if top is not None and tau is not None:
        raise UserError("give top or tau, not both")
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{out}: the audit is a web page, so end its name in .html")
    if top is None and tau is None:
        tau = classifier.about["validation"]["tau"]
    scorer = classifier.scorer  # a damaged one is refused before the long read
    sample, total = _reservoir(documents, samples)
    scores = scorer.score(document.text for document in sample)
    picked = pick(scores, top, tau)
    measures, flags = _inspect(sample, benchmarks or {})
    figures: dict[str, Any] = {
        "documents": total,
        "audited": len(sample),
        "picked": int(picked.sum()),
        "top": top,
        "tau": float(scores[picked].min()) if tau is None else tau,
        "measures": {name: _compare(values, picked) for name, values in measures.items()},
        "counts": {name: (int(has[picked].sum()), int(has[~picked].sum())) for name, has in flags.items()},
        "sources": _sources(sample, picked),
    }
    ranked = [(sample[index], scores[index]) for index in np.argsort(-scores, kind="stable")]
    above, below = ranked[: picked.sum()], ranked[picked.sum() :]
    examples = {
        "Highest": above[:EXAMPLES], "Just above τ": above[-EXAMPLES:],
        "Just below τ": below[:EXAMPLES], "Lowest": below[-EXAMPLES:],
    }  # fmt: skip
    write_page(
        Path(out), TEMPLATE, **figures, classifier=classifier, benchmarks=bool(benchmarks),
        features=_strongest(scorer.weights), kinds=structure.KINDS, window=structure.WINDOW,
        examples=examples, example_characters=EXAMPLE_CHARACTERS,
        charts=_charts(scores, picked, figures["tau"], classifier.about["validation"]["curve"]),
    )  # fmt: skip
    return figures


def _reservoir(documents: Iterable[Document], size: int) -> tuple[list[Document], int]:
    sample: list[Document] = []
    rng, total = random.Random(0), 0
    with progress("Reading", "documents") as advance:
        for total, document in enumerate(documents, 1):
            if total <= size:
                sample.append(document)
            elif (slot := rng.randrange(total)) < size:
                sample[slot] = document
            advance(1)
    return sample, total


def _inspect(
    sample: Sequence[Document], benchmarks: Mapping[str, Sequence[str]]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each measure's value, and each yes-or-no finding, for every document."""
    index = BenchmarkIndex(benchmarks)
    values, findings = [], []
    with progress("Measuring", "documents", len(sample)) as advance:
        for text, *_ in sample:
            values.append([measure(text) for measure in MEASURES.values()])
            repeated = {name for name, _ in index.find(text)} if benchmarks else set()
            program = is_program(text)
            findings.append(
                [program, not program and holds_code(text), *(name in repeated for name in benchmarks)]
            )
            advance(1)
    repeats = (f"Repeats an item of {name}" for name in benchmarks)
    names = ["Is source code", "Holds a block of code", *repeats]
    measures = dict(zip(MEASURES, np.transpose(values), strict=True))
    return measures, dict(zip(names, np.transpose(findings), strict=True))


def _compare(values: np.ndarray, picked: np.ndarray) -> dict[str, Any]:
    sides = values[picked], values[~picked]
    return {
        "means": [float(side.mean()) for side in sides],
        "medians": [float(np.median(side)) for side in sides],
        "auc": auc(*sides),
    }


def _sources(sample: Sequence[Document], picked: np.ndarray) -> list[tuple[str, int, int]]:
    """Each source's name, documents and picks, with the most picks first."""
    largest = dict(Counter(document.source for document in sample).most_common(MAX_SOURCES))
    names = [document.source if document.source in largest else "(all others)" for document in sample]
    picks = Counter(name for name, chosen in zip(names, picked, strict=True) if chosen)
    return sorted(
        ((name, size, picks[name]) for name, size in Counter(names).items()), key=lambda row: -row[2]
    )


def _strongest(weights: dict[str, float]) -> list[tuple[tuple[str, float], tuple[str, float]]]:
    ranked = sorted((item for item in weights.items() if item[0] != END), key=lambda item: item[1])
    return list(zip(ranked[::-1][:FEATURES_SHOWN], ranked[:FEATURES_SHOWN], strict=True))


def _charts(scores: np.ndarray, picked: np.ndarray, tau: float, curve: list[dict[str, Any]]) -> str:
    with figure(10, 2.8) as drawing:
        spread, validation = drawing.subplots(1, 2)
        sides = [scores[~picked], scores[picked]]
        spread.hist(
            sides, 100, range=(0, 1), stacked=True, color=("#b0b7bf", COLOURS[0]), label=["others", "picked"]
        )
        spread.set(title="Scores of the audited documents", xlabel="score", ylabel="documents")
        for name in ("accuracy", "precision", "recall"):
            validation.plot([row["tau"] for row in curve], [row[name] for row in curve], label=name)
        validation.set(title="The classifier's validation, on its own two classes", xlabel="τ")
        for axes in (spread, validation):
            axes.axvline(tau, color="black", linewidth=0.8, linestyle="--", label="τ")
            axes.legend()
        return inline(svg(drawing))
