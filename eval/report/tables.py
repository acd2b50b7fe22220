"""The report's tables, made from the rows of results.json."""

from collections import defaultdict
from collections.abc import Iterable

from ..results import Row
from .cells import (
    NONE,
    STYLES,
    change_texts,
    make_table,
    pair,
    relative_text,
    score_text,
    unique,
    verdict_cell,
)
from .formats import Cell, Table
from .run_tables import budgets, data_changes, divergences, expert_use, judges, runs

MARKS = {"better": "*", "worse": "*", "equivalent": "≈", "inconclusive": ""}
UNITS = {"bpb": "bits per byte (lower is better)", "accuracy": "accuracy in % (higher is better)"}
TERMINAL_ROWS = 40


def _flags(row: Row) -> str:
    flags = {
        "at chance": row["at_chance"],
        "one item": row["items"] == 1,
        "unequal repetition": row.get("unequal_repetition"),
    }
    return ", ".join(flag for flag, raised in flags.items() if raised)


def side_by_side(rows: Iterable[Row]) -> list[Row]:
    """Each comparison's models on neighbouring lines."""
    together = defaultdict(list)
    for row in rows:
        together[pair(row), row["metric"]].append(row)
    return [row for group in together.values() for row in group]


def comparisons(rows: Iterable[Row], caption: str) -> Table:
    rows = side_by_side(rows)
    header = ["Comparison", "Metric", "Model", "Baseline", "Change", "Interval", "Relative"]
    header += ["Seeds", "Items", "Verdict", "Flags"]
    lines = [
        [
            pair(row),
            row["metric"],
            row["model"],
            score_text(row, row["baseline_score"]),
            *change_texts(row),
            relative_text(row),
            str(len(row["seeds"])),
            f"{row['items']:,}",
            verdict_cell(row),
            _flags(row),
        ]
        for row in rows
    ]
    return make_table(caption, header, lines, range(3, 9), rows)


def summary(results: Row) -> Table:
    """For a terminal: the comparisons, primary first, or if there are none, the scores."""
    if not results["comparisons"]:
        levels = [row for row in results["scores"] if row["kind"] != "group"]
        means = [[row["arm"], row["model"], row["metric"], score_text(row, row["mean"])] for row in levels]
        return make_table(
            "Means over seeds.", ["Arm", "Model", "Metric", "Score"], means, range(3, 4), levels
        )
    rows = [row for row in results["comparisons"] if row["kind"] != "group" or row["family"] == "primary"]
    if many := len(rows) > TERMINAL_ROWS:
        rows = [row for row in rows if row["family"] == "primary" or row["verdict"] in ("better", "worse")]
    rows = side_by_side(sorted(rows, key=lambda row: row["family"] != "primary"))
    lines = [
        [
            row["arm"] if row["baseline"] == results["arms"][0] else pair(row),
            row["model"],
            row["metric"],
            *change_texts(row),
            verdict_cell(row)._replace(text=row["verdict"] + "†" * row["at_chance"]),
            "primary" * (row["family"] == "primary"),
        ]
        for row in rows
    ]
    caption = (
        f"Changes from {results['arms'][0]} in bits per byte"
        + " or points of accuracy" * any(row["unit"] == "accuracy" for row in rows)
        + ", with corrected intervals."
        + " † Neither arm is above chance." * any(row["at_chance"] for row in rows)
        + " The report has the other comparisons." * many
    )
    return make_table(
        caption, ["Arm", "Model", "Metric", "Change", "Interval", "Verdict", ""], lines, range(3, 5), rows
    )


def scores(results: Row, kind: str, unit: str, title: str) -> Table:
    """Scores with their relative changes. Arms go down the side, unless that makes the table wider."""
    baseline, arms = results["arms"][0], results["arms"]
    changes = {
        (r["model"], r["arm"], r["metric"]): r for r in results["comparisons"] if r["baseline"] == baseline
    }
    levels = {
        (row["model"], row["arm"], row["metric"]): row
        for row in results["scores"]
        if row["kind"] == kind and row["unit"] == unit
    }

    def cell(key: tuple[str, str, str]) -> Cell:
        if key not in levels:
            return NONE
        level, change = levels[key], changes.get(key)
        text = score_text(level, level["mean"]) + "†" * level["at_chance"]
        if change is None:
            return Cell(text)
        return Cell(
            f"{text} ({relative_text(change)}){MARKS[change['verdict']]}", STYLES.get(change["verdict"], "")
        )

    metrics = {
        row["metric"]: row["subject"]
        if kind in ("domain", "dimension")
        else row["metric"].removesuffix("/bpb")
        for row in levels.values()
    }
    models = results["models"] if levels else []
    if kind != "dimension" and len(metrics) > len(arms):
        header = ["Model", kind.capitalize(), *arms]
        lines = [
            [m, name, *(cell((m, arm, metric)) for arm in arms)]
            for metric, name in metrics.items()
            for m in models
        ]
    else:
        header = ["Model", "Arm", *metrics.values()]
        lines = [[m, arm, *(cell((m, arm, metric)) for metric in metrics)] for m in models for arm in arms]
    caption = (
        f"{title}: {UNITS[unit]}, as the mean over seeds, with the change from {baseline} "
        "on the seeds that both have. * The corrected interval leaves out zero."
        + " ≈ It lies within the margin." * bool(results["margin"])
        + " † Not above chance." * (unit == "accuracy")
    )
    for name in metrics.values() if kind == "dimension" else ():
        tasks = unique(
            f"{row['subject']} ({row['items']:,} items)"
            for row in results["scores"]
            if (row["kind"], row["dimension"], row["unit"]) == ("task", name, unit)
        )
        caption += f" {name}: {', '.join(tasks)}."
    records = [
        level
        | {name: changes.get(key, {}).get(name) for name in ("delta", "low", "high", "relative", "verdict")}
        for key, level in levels.items()
    ]
    return make_table(caption, header, lines, range(2, len(header)), records)


def seeds_needed(rows: Iterable[Row]) -> Table:
    rows = side_by_side(row for row in rows if "seeds_needed" in row)
    records = [
        {key: row[key] for key in ("arm", "baseline", "metric", "model")} | row["seeds_needed"]
        for row in rows
    ]
    lines = [
        [
            pair(row),
            row["metric"],
            row["model"],
            *(str(n) if n else NONE for n in row["seeds_needed"].values()),
        ]
        for row in rows
    ]
    header = ["Comparison", "Metric", "Model", *(rows[0]["seeds_needed"] if rows else ())]
    caption = (
        "Seeds needed to find a change of this share of the baseline's score four times in five, "
        "if seeds vary as they do here. A dash: more items are needed, or over 1,000 seeds. "
        "From a few seeds, these counts are rough."
    )
    return make_table(caption, header, lines, range(3, len(header)), records)


def all_tables(results: Row) -> dict[str, Table]:
    """By the names of their files. A table with nothing to show has no rows."""
    rows = results["comparisons"]
    found = [row for row in rows if row["family"] == "exploratory" and row["verdict"] in ("better", "worse")]
    change = "Change is the arm less its baseline, in bits per byte or points of accuracy."
    tables = {
        "primary": comparisons(
            (row for row in rows if row["family"] == "primary"),
            f"Primary comparisons. {change} The intervals hold together with 95% confidence (Bonferroni).",
        ),
        "exploratory": comparisons(
            found, f"Exploratory findings, at a false discovery rate of 5% (Benjamini-Hochberg). {change}"
        ),
        "comparisons": comparisons(rows, f"All comparisons, each corrected within its family. {change}"),
        "domains": scores(results, "domain", "bpb", "Held-out text"),
        "data-changes": data_changes(results["contrasts"]),
        "seeds-needed": seeds_needed(rows),
        "tokens": budgets(results["budgets"]),
        "routing-divergence": divergences(results["routing"]["comparisons"]),
        "routing-use": expert_use(results["routing"]["arms"]),
        "judges": judges(results["judges"]),
        "runs": runs(results["runs"]),
    }
    for unit in UNITS:
        tables[f"dimensions-{unit}"] = scores(
            results, "dimension", unit, "The mean of each dimension's tasks"
        )
        tables[f"tasks-{unit}"] = scores(results, "task", unit, "Tasks")
        tables[f"groups-{unit}"] = scores(results, "group", unit, "Tasks by group")
    return tables
