"""The study's report, with what each arm read, and its perturbations grouped by the paper's axes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...code_data.perturb.kinds import axes
from ...eval.report.cells import NONE, STYLES, make_table, relative_text, unique
from ...eval.report.formats import Cell, Table
from ...eval.report.page import Findings
from ...eval.report.tables import MARKS
from ...eval.results import Contrast, Row, RunKey, compare_arms
from ...eval.scores import Scores
from ...train.record import read_record
from ..report import appendix, loss_curves, publish_findings
from .plan import Plan
from .settings import Stage

AllScores = Mapping[RunKey, Sequence[Scores]]


def write_report(plan: Plan, states: Mapping[RunKey, str], scores: AllScores) -> Path:
    settings, curves, folders = plan.settings, defaultdict[RunKey, dict](dict), {}
    first, *others = settings.arms
    pairs = dict.fromkeys([*((arm, first) for arm in others), *settings.compare])
    data, warnings = _data(plan), []
    for run, state in states.items():
        stages = zip(plan.stages[run.model, run.arm], plan.records(run)[1:], strict=True)
        for number, (planned, record) in enumerate(stages, 1):
            if state == "finished":
                series, folders[run] = {f"stage {number}": "loss"}, record.folder
                curves[run] |= loss_curves(record.folder, planned.settings.steps, planned.step_tokens, series)
            elif record.state() == "failed":
                warnings.append(read_record(record.folder)["error"])
    if lossy := unique(
        row["set"] for row in data.records if row["dropped"] + row["cut"] > row["available"] / 20
    ):
        warnings.append(f"Over 5% of {', '.join(lossy)} exceeds train.seq_len or the model's context.")
    if bare := [name for name in settings.sets if name not in plan.held_out]:
        warnings.append(f"No response is held out of {', '.join(bare)}, so there is no score for it.")
    unscored = [run.label for run, state in states.items() if state == "finished" and run not in scores]
    if unscored and (plan.held_out or settings.eval.tasks):
        warnings.append(
            f"Runs such as {unscored[0]} lack scores; run again without --arm, --seed or --model."
        )
    bases = ", ".join(base.name for base in plan.bases.values())
    findings = Findings(
        title=settings.out.name,
        description=f"Fine-tuning of {bases}. Seeds change only the samples' order and choice. "
        "Held-out text is the responses, unperturbed. Every arm is prompted in the format of training.",
        states=states,
        scores=scores,
        contrasts=[Contrast(arm, baseline, settings.primary) for arm, baseline in pairs],
        margin=settings.margin,
        warnings=unique(warnings),
        curves=curves,
        tables={"axes": _axes(plan, scores), "samples": data},
        appendix=appendix(settings, folders),
    )
    return publish_findings(findings, settings.out)


def _data(plan: Plan) -> Table:
    rows: list[Row] = []
    for (model, arm), stages in plan.stages.items():
        for number, planned in enumerate(stages, 1):
            steps, epoch = planned.settings.steps, sum(taken for _, taken in planned.portions)
            for part, prepared, (samples, taken) in zip(
                planned.stage.data, planned.prepared, planned.portions, strict=True
            ):
                rows.append(
                    {"model": model, "arm": arm, "stage": number, "data": part.label, "set": part.set}
                    | {"samples": taken, "available": len(samples)}
                    | {name: samples.counts[name] for name in ("tokens", "scored", "cut", "dropped")}
                    | {"empty": prepared.empty, "changed": prepared.changed, "steps": steps}
                    | {"epochs": steps * planned.settings.batch_size / epoch, "rho": prepared.rho}
                )
    counts = ["samples", "available", "tokens", "scored", "cut", "dropped", "empty", "steps"]
    lines = [
        [row["model"], row["arm"], str(row["stage"]), row["data"], *(f"{row[name]:,}" for name in counts)]
        + [f"{row[name]:.3g}" if row[name] else "" for name in ("epochs", "rho")]
        + [f"{row['changed']:,}" if row["changed"] else ""]
        for row in rows
    ]
    header = ["Model", "Arm", "Stage", "Data", *map(str.capitalize, counts), "Epochs", "ρ", "Changed"]
    caption = (
        "The samples of an epoch, drawn from those available. Tokens, scored tokens and samples cut "
        "to seq_len count all that are available. Dropped: the prompt left no room. Empty: no response. "
        "Changed: by the perturbation; the others are as they were."
    )
    return make_table(caption, header, lines, range(4, len(header)), rows)


def _groups(plan: Plan) -> Iterator[tuple[tuple[str, str, str, str], str]]:
    """Each arm with one perturbation, under its model, its unperturbed twin, and each axis and place."""

    def unperturbed(stage: Stage) -> Stage:
        return stage.model_copy(update={"data": [p.model_copy(update={"perturb": None}) for p in stage.data]})

    arms = plan.settings.arms
    for (model, arm), stages in plan.stages.items():
        changes = [
            (part.perturb, prepared.rho)
            for planned in stages
            for part, prepared in zip(planned.stage.data, planned.prepared, strict=True)
            if part.perturb
        ]
        plain = list(map(unperturbed, arms[arm]))
        if len(changes) == 1 and (twin := next((name for name in arms if arms[name] == plain), None)):
            yield from (((model, twin, axis, str(place)), arm) for axis, place in axes(*changes[0]).items())


def _mean(sets: Sequence[Scores]) -> Scores:
    columns = [name for name in ("bits", "correct") if getattr(sets[0], name) is not None]
    return replace(sets[0], **{name: np.mean([getattr(one, name) for one in sets], 0) for name in columns})


def _axes(plan: Plan, scores: AllScores) -> Table:
    """A group counts as one arm, which scores on each item the mean of its members."""
    members = defaultdict(list)
    for group, arm in _groups(plan):
        members[group].append(arm)
    means, contrasts = dict(scores), {}
    for (model, twin, axis, place), arms in members.items():
        name = f"{axis}: {place} ({twin})"
        contrasts[name] = Contrast(name, twin, facts={"axis": axis, "place": place})
        for seed in plan.settings.seeds:
            own = [scores.get(RunKey(model, arm, seed), ()) for arm in arms]
            if all(own):
                means[RunKey(model, name, seed)] = [_mean(sets) for sets in zip(*own, strict=True)]
    compared = (
        compare_arms(means, list(contrasts.values()), plan.settings.margin)["comparisons"] if members else []
    )
    shown = {
        (row["model"], row["baseline"], row["axis"], row["place"], row["metric"]): row
        for row in compared
        if row["kind"] in ("domain", "dimension")
    }
    metrics = unique(key[-1] for key in shown)

    def cell(row: Row | None) -> Cell:
        return (
            Cell(relative_text(row) + MARKS[row["verdict"]], STYLES.get(row["verdict"], "")) if row else NONE
        )

    lines = [
        [*group, ", ".join(members[group]), *(cell(shown.get((*group, metric))) for metric in metrics)]
        for group in sorted(members if shown else ())
    ]
    names = (metric.replace("dimension[", "").replace("]", "") for metric in metrics)
    header = ["Model", "Against", "Axis", "Place", "Arms", *names]
    caption = (
        "Perturbations grouped by axis: the change of each group's mean from the unperturbed arm. "
        "* The interval leaves out zero, at a false discovery rate of 5% in a family of its own."
    )
    return make_table(caption, header, lines, range(5, len(header)), compared)
