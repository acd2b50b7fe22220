"""Write results.json, report.html and the tables and figures beside them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ...common.files import atomic, write_json
from ...common.pages import inline, save_figure, svg, write_page
from ..judge import agreement
from ..results import Contrast, Row, RunKey, compare_arms
from ..routing import Routes, compare_routing, expert_use
from ..scores import Scores
from . import figures
from .cells import pair, unique
from .formats import Table
from .tables import all_tables

VERSION = 1
TEMPLATE = Path(__file__).parents[1] / "templates" / "report.html"
CUTS = {
    "truncated": "exceed the model's context, so that it saw only part of them",
    "fewer_shots": "lost few-shot examples to fit the model's context",
}


@dataclass
class Findings:
    """What a report is made of. Sections whose data is left out do not appear."""

    title: str
    description: str
    states: Mapping[RunKey, str]  # every planned run, the baseline's first: "finished", or what went wrong
    scores: Mapping[RunKey, Sequence[Scores]]
    contrasts: Sequence[Contrast]
    margin: float | None = None
    warnings: Sequence[str] = ()
    sweep: Row | None = None  # {"label": ..., "points": {arm: x}}
    budgets: Sequence[Row] = ()
    curves: figures.Curves = field(default_factory=dict)
    routes: Mapping[RunKey, Routes] = field(default_factory=dict)
    tables: Mapping[str, Table] = field(default_factory=dict)  # fine-tuning's; also put in results.json
    appendix: Mapping[str, str] = field(default_factory=dict)  # settings and versions, as text


def gather_results(findings: Findings) -> Row:
    """The content of results.json."""
    compared = compare_arms(findings.scores, findings.contrasts, findings.margin)
    return {
        "title": findings.title,
        "description": findings.description,
        "arms": unique(key.arm for key in findings.states),
        "models": unique(key.model for key in findings.states),
        "margin": findings.margin,
        "warnings": [*_warnings(findings, compared["comparisons"]), *findings.warnings],
        **compared,
        "contrasts": [
            {"arm": c.arm, "baseline": c.baseline, "null": c.null, **c.facts} for c in findings.contrasts
        ],
        "runs": [key._asdict() | {"state": state} for key, state in findings.states.items()],
        "budgets": list(findings.budgets),
        "sweep": findings.sweep,
        "judges": list(agreement(one for own in findings.scores.values() for one in own)),
        **{name: list(table.records) for name, table in findings.tables.items()},
        "routing": {
            "arms": expert_use(findings.routes),
            "comparisons": compare_routing(findings.routes, findings.contrasts),
        },
    }


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)


def _warnings(findings: Findings, rows: Sequence[Row]) -> list[str]:
    warnings = []
    if absent := {key: state for key, state in findings.states.items() if state != "finished"}:
        by_state = [
            f"{state}: {_some([key.label for key in absent if absent[key] == state])}"
            for state in unique(absent.values())
        ]
        warnings.append(f"{len(absent)} of {len(findings.states)} runs are left out ({'; '.join(by_state)}).")
    if not findings.contrasts:
        warnings.append("There is one arm, so there is nothing to compare.")
    if single := unique(pair(row) for row in rows if len(row["seeds"]) == 1):
        warnings.append(
            f"One seed cannot tell an effect from noise, so there is no interval or verdict for "
            f"{_some(single)}. Use three seeds or more."
        )
    if rows and max(len(row["seeds"]) for row in rows) == 2:
        warnings.append("Two seeds give very wide intervals. A third would narrow them several times over.")
    if lone := unique(row["metric"] for row in rows if row["items"] == 1 and row["kind"] != "group"):
        warnings.append(
            f"One item gives no interval, so there is no verdict on {_some(lone)}. Score more items."
        )
    compared = {(row["arm"], row["baseline"], row["metric"]) for row in rows}
    started = {key[:2] for key in compared}
    if unscored := unique(
        metric
        for c in findings.contrasts
        for metric in c.primary
        if (c.arm, c.baseline) in started and (c.arm, c.baseline, metric) not in compared
    ):
        warnings.append(f"These primary metrics have no scores: {_some(unscored)}.")
    for count, fault in CUTS.items():
        scored = chain.from_iterable(findings.scores.values())
        cut = {
            one.name: f"{n:,} of {len(one.ids):,} in {one.name}"
            for one in scored
            if (n := getattr(one, count))
        }
        if cut:
            warnings.append(f"Items that {fault}: {_some(list(cut.values()))}.")
    return warnings


def write_findings(findings: Findings, folder: str | Path, pdf: bool = False) -> Path:
    """Write the report into `folder`, and return the page's path. PDF figures double the time."""
    results, folder = gather_results(findings), Path(folder)
    tables = all_tables(results) | dict(findings.tables)
    first: dict[str, RunKey] = {}
    for key in findings.routes:
        first.setdefault(key.model, key)
    drawings = {
        "forest": figures.forest(results["comparisons"]),
        "sweep": figures.response(results),
        "loss": figures.losses(findings.curves),
        "routing-divergence": figures.divergence(results["routing"]["comparisons"]),
        "routing-experts": figures.experts({key.label: findings.routes[key] for key in first.values()}),
    }
    images = {name: svg(drawing) for name, drawing in drawings.items() if drawing}
    shown = {name: table for name, table in tables.items() if table.rows}
    written = set()
    with ExitStack() as together:  # no file takes its name until all are written, so two reports never mix

        def place(name: str) -> Path:
            written.add(name)
            return together.enter_context(atomic(folder / name))

        write_json(place("results.json"), results, VERSION)
        write_page(
            place("report.html"), TEMPLATE, results=results, tables=shown, appendix=findings.appendix,
            images={name: inline(image) for name, image in images.items()}, max_panels=figures.MAX_PANELS,
        )  # fmt: skip
        for name, image in images.items():
            place(f"figures/{name}.svg").write_text(image, "utf-8")
            if pdf and (drawing := drawings[name]):
                save_figure(drawing, place(f"figures/{name}.pdf"))
        for name, table in shown.items():
            for suffix, text in (("csv", table.csv), ("md", table.markdown), ("tex", table.latex)):
                place(f"tables/{name}.{suffix}").write_text(text(), "utf-8")
    ours = {f"figures/{name}.{suffix}" for name in drawings for suffix in ("svg", "pdf")}
    ours |= {f"tables/{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex")}
    for name in ours - written:  # an earlier report's, which would pass for this one's
        (folder / name).unlink(missing_ok=True)
    return folder / "report.html"
