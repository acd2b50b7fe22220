"""Gather what a study's runs have left, and report it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import yaml

from ..common.errors import UserError
from ..common.files import Unreadable, read_json
from ..common.printing import result_console
from ..common.progress import note, short
from ..common.settings import Settings
from ..data_mix.ledger import LEDGER_VERSION
from ..eval.report.page import VERSION, Findings, write_findings
from ..eval.report.tables import summary
from ..eval.results import Row, RunKey
from ..train.logs import METRICS
from ..train.record import read_record
from .contrasts import Account, study_contrasts
from .evaluation import run_scores
from .plan import StudyData
from .routing import run_routes
from .runs import run_record, run_state, study_runs
from .study import Study, StudyArm

CURVE_POINTS = 100
CURVE_STEPS = 2000  # of a longer run, only this many evenly spaced steps are parsed


def write_report(study: Study, data: StudyData, pdf: bool = False) -> Path:
    """Write results.json and report.html from the runs' stored scores, and print the main table."""
    runs = {RunKey(run.model, run.arm, run.seed): run for run in study_runs(study)}
    states: dict[RunKey, str] = {key: run_state(study, data, run) for key, run in runs.items()}
    for run in runs.values():
        run_record(study, data, run).refuse_if_stale()
    stored = study.out / "results.json"
    if set(states.values()) == {"missing"} and stored.exists() and read_json(stored, VERSION)["scores"]:
        raise UserError(f"{stored}: is left as it was, since none of the runs now named has been trained")
    finished = {key: run for key, run in runs.items() if states[key] == "finished"}
    scores = {key: own for key, run in finished.items() if (own := run_scores(study, data, run))}
    routed = {key: run for key, run in finished.items() if study.model_configs[key.model].experts}
    routes = {key: kept for key, run in routed.items() if (kept := run_routes(study, data, run))}
    mixtures = {arm: data.mixture(arm, 0) for arm in study.arms}
    accounts = {arm: mixture.account(mixture.totals) for arm, mixture in mixtures.items()}
    try:
        ledgers = {key: read_json(run.ledger, LEDGER_VERSION) for key, run in finished.items()}
    except Unreadable as error:
        raise UserError(f"{error}; `moemix study` makes it again") from error

    wanted = len(data.corpus.held_out) + len(study.eval.tasks)
    lacking = {
        "did not consume the planned tokens": [
            key for key in finished if _tokens(ledgers[key]) != _tokens(accounts[key.arm])
        ],
        "lack current scores, which `moemix eval` makes": [
            k for k in finished if len(scores.get(k, ())) < wanted
        ],
        "lack current routing, which `moemix routing` makes": [
            key for key in routed if key not in routes and data.corpus.held_out
        ],
    }
    warnings = [
        f"{len(keys)} of {len(finished)} finished runs, such as {keys[0].label}, {fault}."
        for fault, keys in lacking.items()
        if keys
    ]
    warnings += [
        f"{run.label} failed: {read_record(run.folder)['error']}"
        for key, run in runs.items()
        if states[key] == "failed"
    ][:3]
    if bare := [domain for domain in study.domains if domain not in data.corpus.held_out]:
        warnings.append(f"No text is held out of {', '.join(bare)}, so there is no score for it.")
    losses = {"all domains": "loss", **{domain: f"loss/{domain}" for domain in study.domains}}
    findings = Findings(
        title=study.out.name,
        description=_description(study, data.corpus.vocab_size),
        states=states,
        scores=scores,
        contrasts=study_contrasts(study, accounts),
        margin=study.margin,
        warnings=warnings,
        sweep=_sweep(study, data),
        budgets=list(_budgets(accounts, ledgers)),
        curves={
            key: loss_curves(run.folder, study.train.steps, study.train.step_tokens, losses)
            for key, run in finished.items()
        },
        routes=routes,
        appendix=appendix(study, {key: run.folder for key, run in finished.items()}),
    )
    return publish_findings(findings, study.out, pdf)


def publish_findings(findings: Findings, folder: Path, pdf: bool = False) -> Path:
    """Write the report, print its main table, and return the page's path."""
    page = write_findings(findings, folder, pdf)
    results = read_json(folder / "results.json", VERSION)
    console = result_console()
    if (table := summary(results)).rows:
        console.print(table.terminal())
    if results["scores"]:
        console.print(table.caption, soft_wrap=True)
    for warning in results["warnings"]:
        console.print(warning, soft_wrap=True)
    print(f"Report: {page}")
    return page


def _description(study: Study, vocab: int) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    size = [counted(len(study.arms), "arm"), counted(len(study.seeds), "seed")]
    if study.models:
        size.insert(0, counted(len(study.models), "model"))
    text = f"{' × '.join(size)}, each run on {short(study.train.steps * study.train.step_tokens)} tokens. "
    if study.branch_step:
        text += (
            f"A seed's arms branch from one run at step {study.branch_step:,} of {study.train.steps:,}, "
            "so this measures a late change of data, not training from scratch."
        )
    else:
        text += "Every arm is trained from scratch."
    if study.simulate_tokens:
        text += f" Data repeats as it would in a run of {short(study.simulate_tokens)} tokens."
    for name, model in study.model_configs.items():
        kind = f"top-{model.top_k} of {model.experts} experts" if model.experts else "dense"
        text += f" {'Model ' + name if name else 'The model'}: {counted(model.layers, 'layer')}, {kind}, "
        text += f"{short(model.parameter_count(vocab))} parameters."
    return text


def _sweep(study: Study, data: StudyData) -> Row | None:
    if not study.sweep:
        return None
    points, baseline = study.sweep.points(), next(iter(study.arms))
    # The reference lies on the curve of a sweep that changes nothing else.
    if study.sweep.domain and not study.sweep.drop and study.arms[baseline] == StudyArm():
        points[baseline] = float(data.shares(None).domains[study.sweep.domain])
    return {"label": study.sweep.label + ", after the branch" * bool(study.branch_step), "points": points}


def _lines(account: Account) -> dict[str, Row]:
    """The whole budget, each domain, and the pools of a domain that has several."""
    lines = {"": account}
    for name, domain in account["domains"].items():
        lines |= {name: domain} | (domain["pools"] if len(domain["pools"]) > 1 else {})
    return lines


def _tokens(account: Account) -> dict[str, int]:
    """Without empty lines: a domain of weight 0 may come or go, and change no run."""
    return {name: line["tokens"] for name, line in _lines(account).items() if line["tokens"]}


def _budgets(accounts: dict[str, Account], ledgers: dict[RunKey, Account]) -> Iterator[Row]:
    for arm, account in accounts.items():
        consumed = [_lines(ledger) for key, ledger in ledgers.items() if key.arm == arm]
        for pool, line in _lines(account).items():
            yield {
                "arm": arm,
                "pool": pool,
                "share": line["tokens"] / account["tokens"],
                "planned": line["tokens"],
                "consumed": sorted({lines.get(pool, {}).get("tokens", 0) for lines in consumed}),
                "epochs": line.get("epochs"),
            }


def loss_curves(folder: Path, steps: int, step_tokens: float, names: dict[str, str]) -> dict[str, np.ndarray]:
    """These logged losses, by their titles, averaged over short spans of steps."""
    stride = -(-steps // CURVE_STEPS)
    try:
        with (folder / METRICS).open("rb") as lines:
            rows = list(map(json.loads, islice(lines, 0, None, stride)))
        if [row["step"] for row in rows] != list(range(1, steps + 1, stride)):
            raise ValueError("steps are missing")
        series = {
            title: np.array([(row["step"], row[name]) for row in rows if name in row], float)
            for title, name in names.items()
        }
    except (OSError, ValueError, TypeError, KeyError):
        note(f"{folder / METRICS}: is damaged or missing, so this run's loss is not drawn")
        return {}
    curves, span = {}, max(steps // CURVE_POINTS, 5)
    for title in (title for title in names if len(series[title])):
        step, loss = series[title].T
        _, bins, sizes = np.unique((step - 1) // span, return_inverse=True, return_counts=True)
        tokens = np.bincount(bins, step) * step_tokens
        curves[title] = np.column_stack([tokens, np.bincount(bins, loss)]) / sizes[:, None]
    return curves


def appendix(study: Settings, finished: dict[RunKey, Path]) -> dict[str, str]:
    versions = defaultdict(list)
    for run, folder in finished.items():
        record = read_record(folder)
        text = ", ".join(
            [*(f"{name} {number}" for name, number in record["versions"].items()), *record["engines"]]
        )
        versions[text].append(run.label)
    settings = study.model_dump(mode="json", exclude_none=True, exclude={"out", "data", "executor"})
    return {
        "Settings": yaml.safe_dump(
            settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
        ),
        "Versions": "\n".join(f"{text}\n  {', '.join(labels)}" for text, labels in versions.items()),
    }
