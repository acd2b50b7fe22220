"""The report's figures. Each axes takes about 50 ms to draw, so their number is capped."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...common.pages import COLOURS, figure
from ...common.progress import short
from ..results import Row, RunKey
from ..routing import Routes, shares
from .cells import pair, signed, unique

WIDTH = 10.0
MAX_PANELS = 12
MARKERS = "osD^vP"
VERDICTS = {"better": "#009e73", "worse": "#d55e00", "equivalent": "#0072b2", "inconclusive": "#7a828c"}
LINEAR = 4  # per cent: the forest plot's axis is near linear up to here, and logarithmic beyond

Curves = Mapping[RunKey, Mapping[str, np.ndarray]]  # a run's [points, 2] of tokens and loss, by panel


def _rows(panels: int, columns: int) -> int:
    return -(-min(panels, MAX_PANELS) // columns)


def _panels(drawing: Figure, titles: Sequence[str], columns: int, **shared: bool) -> dict[str, Axes]:
    titles = titles[:MAX_PANELS]
    grid = drawing.subplots(_rows(len(titles), columns), min(columns, len(titles)), squeeze=False, **shared)  # type: ignore[call-overload]
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    for axes, title in zip(grid.flat, titles, strict=False):
        axes.set_title(title if len(title) < 30 else title.replace(" vs ", "\nvs ").replace("[", "\n["), y=1)
    return dict(zip(titles, grid.flat, strict=False))


def _legend(drawing: Figure, entries: Mapping[str, dict]) -> None:
    handles = [Line2D([], [], **style) for style in entries.values()]
    drawing.legend(
        handles,
        list(entries),
        loc="outside upper center",
        ncols=min(len(entries), int(8 * drawing.get_figwidth() / (6 + max(map(len, entries)) / 2)) or 1),
    )


def _percent(row: Row) -> list[float]:
    """The change and the ends of its interval, as per cent of the baseline's score."""
    return [
        100 * (row["delta"] if row[key] is None else row[key]) / row["baseline_score"]
        for key in ("delta", "low", "high")
    ]


def _worth_drawing(row: Row) -> bool:
    headline = row["kind"] in ("domain", "dimension") and row["unit"] == "bpb"
    return row["relative"] is not None and (headline or row["family"] == "primary")


def _compressed_ticks(low: float, high: float, most: int) -> list[float]:
    gap = (np.arcsinh(high / LINEAR) - np.arcsinh(low / LINEAR)) / most
    ticks = [0.0]
    for tick in np.outer(10.0 ** np.arange(7), [1, 2, 5]).flat:
        if np.arcsinh(tick / LINEAR) - np.arcsinh(ticks[-1] / LINEAR) >= gap:
            ticks.append(tick)
    return [tick for tick in np.union1d(np.negative(ticks), ticks) if low <= tick <= high]


def forest(comparisons: Sequence[Row]) -> Figure | None:
    if not (rows := list(filter(_worth_drawing, comparisons))):
        return None
    pairs = unique(map(pair, rows))
    metrics, models = unique(row["metric"] for row in rows), unique(row["model"] for row in rows)
    columns = len(pairs) if len(pairs) <= 4 else 3
    height = 0.65 + _rows(len(pairs), columns) * (0.55 + len(metrics) * (0.1 + 0.13 * len(models)))
    ends = [0.0, *(value for row in rows for value in _percent(row))]
    wide = max(map(abs, ends)) > 4 * LINEAR
    with figure(min(WIDTH, 2.5 + 3.5 * columns), height) as drawing:
        panels = _panels(drawing, pairs, columns, sharey=True)
        for title, axes in panels.items():
            own = [row for row in rows if pair(row) == title]
            axes.axvline(0, color="black", linewidth=0.7)
            for row in own:
                model, colour = models.index(row["model"]), VERDICTS[row["verdict"]]
                y = metrics.index(row["metric"]) + 0.7 * ((model + 0.5) / len(models) - 0.5)
                axes.plot(
                    _percent(row), [y] * 3, color=colour, marker=MARKERS[model % len(MARKERS)], markevery=[0],
                    markersize=5, markerfacecolor=colour if row["family"] == "primary" else "white",
                )  # fmt: skip
            axes.update_datalim([(min(ends), 0), (max(ends), 0)])
            if wide:  # one large effect would otherwise flatten all the others
                axes.set_xscale("asinh", linear_width=LINEAR)
                axes.set_xticks(_compressed_ticks(min(ends), max(ends), min(10, 18 // columns)))
                axes.minorticks_off()
            else:
                axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: signed(x, "g") if x else "0"))
            axes.set_yticks(range(len(metrics)), metrics)
            axes.set_ylim(len(metrics) - 0.5, -0.5)
            axes.grid(axis="x", color="#e6e9ed")
        drawing.supxlabel("change from the baseline, %" + " (compressed away from 0)" * wide, size=9)
        point = {"linestyle": "", "color": "black", "marker": "o", "markersize": 5}
        _legend(
            drawing,
            {name: {"color": VERDICTS[name]} for name in sorted({row["verdict"] for row in rows})}
            | {"primary": point, "exploratory": point | {"markerfacecolor": "white"}}
            | {
                f"model {m}": point | {"marker": MARKERS[i % len(MARKERS)]} for i, m in enumerate(models) if m
            },
        )
        return drawing


def response(results: Row) -> Figure | None:
    """A sweep's change from the baseline, with the comparisons' own intervals as its band."""
    if not (sweep := results["sweep"]):
        return None
    rows = [
        row
        for row in results["comparisons"]
        if row["arm"] in sweep["points"] and row["baseline"] == results["arms"][0]
    ]
    if not (rows := sorted(filter(_worth_drawing, rows), key=lambda row: row["family"] != "primary")):
        return None
    metrics, models = unique(row["metric"] for row in rows), unique(row["model"] for row in rows)
    start = [(x, 0, 0, 0) for arm, x in sweep["points"].items() if arm == results["arms"][0]]
    with figure(WIDTH, 0.6 + 2 * _rows(len(metrics), 4)) as drawing:
        for metric, axes in _panels(drawing, metrics, 4).items():
            axes.axhline(0, color="black", linewidth=0.7)
            for index, model in enumerate(models):
                own = [row for row in rows if (row["metric"], row["model"]) == (metric, model)]
                points = sorted(start + [(sweep["points"][row["arm"]], *_percent(row)) for row in own])
                x, change, low, high = np.reshape(points, (-1, 4)).T
                axes.plot(x, change, marker="o", markersize=3.5, color=f"C{index}")
                axes.fill_between(x, low, high, color=f"C{index}", alpha=0.18, linewidth=0)
            # A band from few seeds may be so wide that the curve would look flat.
            if most := 5 * max(abs(_percent(row)[0]) for row in rows if row["metric"] == metric):
                axes.set_ylim(*np.clip(axes.get_ylim(), -most, most))
        drawing.supxlabel(sweep["label"], size=9)
        drawing.supylabel(f"change from {results['arms'][0]}, %", size=9)
        if any(models):
            _legend(drawing, {model: {"color": f"C{index}"} for index, model in enumerate(models)})
        return drawing


def losses(curves: Curves) -> Figure | None:
    """Training loss: each arm's mean over seeds, in a band from the lowest seed to the highest."""
    lines: dict[str, dict[tuple[str, str], list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for key, run in curves.items():
        for title, points in run.items():
            lines[title][key.model, key.arm].append(points)
    if not lines:
        return None
    arms, models = unique(key.arm for key in curves), unique(key.model for key in curves)
    dashes = ["-", "--", ":", "-."] * len(models)
    with figure(WIDTH, 0.7 + 2 * _rows(len(lines), 4)) as drawing:
        for title, axes in _panels(drawing, list(lines), 4).items():
            late = []
            for (model, arm), seeds in lines[title].items():
                x = seeds[0][:, 0]
                y = np.array([np.interp(x, *points.T) for points in seeds])
                colour = COLOURS[arms.index(arm) % len(COLOURS)]
                axes.plot(
                    x, y.mean(axis=0), color=colour, linewidth=1.1, linestyle=dashes[models.index(model)]
                )
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.15, linewidth=0)
                late.append(y[:, len(x) // 8 :].max())
            axes.set_ylim(top=max(late))  # the first steps' fall would hide the differences
            axes.locator_params(nbins=4)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: short(abs(tokens))))
        drawing.supxlabel("tokens", size=9)
        drawing.supylabel("nats per token", size=9)
        _legend(
            drawing,
            {arm: {"color": COLOURS[index % len(COLOURS)]} for index, arm in enumerate(arms)}
            | {f"model {m}": {"color": "black", "linestyle": dashes[i]} for i, m in enumerate(models) if m},
        )
        return drawing


def divergence(comparisons: Sequence[Row]) -> Figure | None:
    """A heat map of domains by layers for each comparison, on one scale, with the null first."""
    maps: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for row in sorted(comparisons, key=lambda row: not row["null"]):
        title = f"{row['model']}: " * bool(row["model"]) + pair(row) + " (null)" * row["null"]
        maps[title][row["domain"]] = row["by_layer"]
    if not maps:
        return None
    domains = unique(row["domain"] for row in comparisons)
    top = max(max(row["by_layer"]) for row in comparisons) or 1
    columns = len(maps) if len(maps) <= 4 else 3
    height = 0.3 + _rows(len(maps), columns) * (0.6 + 0.22 * len(domains))
    with figure(min(WIDTH, 2 + 3 * columns), height) as drawing:
        panels = _panels(drawing, list(maps), columns, sharey=True)
        for title, axes in panels.items():
            bits = list(maps[title].values())
            image = axes.imshow(bits, cmap="magma_r", vmin=0, vmax=top, aspect="auto", interpolation="none")
            axes.set_yticks(range(len(domains)), domains)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        drawing.supxlabel("layer", size=9)
        drawing.colorbar(image, ax=list(panels.values()), label="bits", pad=0.02, aspect=10 * height)
        return drawing


def _strip(axes: Axes, blocks: np.ndarray, names: Sequence[str], y: str, colour: str) -> None:
    """[D, rows, E] as one image with a block for each domain, which draws much faster than D axes."""
    _, rows, experts = blocks.shape
    image = axes.imshow(np.hstack(list(blocks)), cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    edges = np.arange(len(names) + 1) * experts - 0.5
    axes.vlines(edges, -0.5, rows - 0.5, color="black", linewidth=0.8)
    axes.set_xticks(edges[:-1] + experts / 2, names, rotation=90 * (len(names) * max(map(len, names)) > 110))
    axes.tick_params(axis="x", length=0)
    axes.spines["top"].set_visible(True)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set(xlabel=f"experts 0 to {experts - 1}, in each domain", ylabel=y)
    axes.figure.colorbar(image, ax=axes, label=colour, pad=0.015, fraction=0.03, aspect=12)


def _histograms(axes: Axes, routes: Routes, title: str) -> None:
    _strip(axes, shares(routes.counts()), routes.names, "layer", "share of choices")
    axes.set_title(title, y=1)


def experts(examples: Mapping[str, Routes]) -> Figure | None:
    """For one run of each model: its histograms, and which experts work together in its middle layer."""
    if not examples:
        return None
    with figure(WIDTH, 4.2 * len(examples)) as drawing:
        grid = drawing.subplots(2 * len(examples)).reshape(-1, 2)
        for (above, below), (label, routes) in zip(grid, examples.items(), strict=True):
            _histograms(above, routes, f"{label}: expert histograms")
            layer = len(routes.choices) // 2
            pairs = routes.coactivation()[:, layer] / np.bincount(routes.domains)[:, None, None]
            _strip(below, pairs, routes.names, "expert", "share of tokens")
            below.set_title(f"{label}: co-activation in layer {layer}", y=1)
        return drawing


def histograms(routes: Routes, title: str) -> Figure:
    with figure(WIDTH, 2 + 0.1 * len(routes.choices)) as drawing:
        _histograms(drawing.subplots(), routes, title)
        return drawing
