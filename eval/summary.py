"""The table that `moemix eval` prints and saves."""

from collections.abc import Iterator, Sequence
from typing import Any

from .report.formats import Table
from .scores import Scores

Row = dict[str, Any]


def score_rows(scores: Scores, **about: Any) -> Iterator[Row]:
    """One row for each metric over all items, and then over each group."""
    cuts = {"truncated": scores.truncated, "fewer_shots": scores.fewer_shots}
    for metric in scores.metrics():
        for group in [None, *scores.group_names]:
            yield about | {
                "metric": metric, "group": "" if group is None else group or "none",
                "items": int(scores.members(group).sum()), "value": scores.metrics(group)[metric],
                "chance": "" if metric == scores.bpb_metric else scores.mean_chance(group),
            } | (cuts if group is None else {})  # fmt: skip


def score_table(rows: Sequence[Row]) -> Table:
    header = [name for name in rows[0] if name == "value" or any(row.get(name) for row in rows)]
    values = ([row.get(name, "") for name in header] for row in rows)
    cells = [[f"{value:.4f}" if isinstance(value, float) else str(value) for value in row] for row in values]
    return Table("", header, cells, range(header.index("items"), len(header)), rows)
