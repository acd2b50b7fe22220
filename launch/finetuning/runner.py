"""Train, evaluate and report a fine-tuning file, or export one of its runs."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...common.errors import UserError
from ...common.files import locked, refuse_occupied, write_json
from ...common.progress import note
from ...eval.evaluate import evaluate_benchmark
from ...eval.language_model import LanguageModel
from ...eval.results import RunKey
from ...eval.scores import Scores
from ...eval.settings import Task
from ...eval.tasks.items import Benchmark, load_items
from ...train.finetune.feed import SampleFeed
from ...train.loop import Job, train
from ...train.monitor import Diverged, raise_if_diverged
from ...train.record import RECORD, Record
from ...train.world import World, join_world
from ..evaluation import ScoreFiles, check_tasks, choose_runs
from ..retraining import before_tuning
from .bases import export
from .plan import Plan, plan_finetune
from .report import write_report
from .settings import Finetune

LEDGER_VERSION = 1


def finetune(
    settings: Finetune, arm: str | None = None, seed: int | None = None, model: str | None = None
) -> Path | None:
    """Do what the chosen runs (by default, all) still need. Returns the report's path, on rank 0.

    If a run diverges the others go on, and `Diverged` is raised after the report is written.
    """
    chosen = choose_runs(settings.runs, arm=arm, seed=seed, model=model)
    tasks, held_out = list[Benchmark](), dict[str, Benchmark]()

    def files(plan: Plan, run: RunKey) -> ScoreFiles:
        record = plan.records(run)[-1]
        return ScoreFiles(record.folder / "scores", record.identity, tasks, held_out)

    def is_whole(plan: Plan, run: RunKey) -> bool:
        """A finished run may lose its checkpoints, to free the disk, once nothing more is asked of it."""
        return plan.state(run) == "finished" and (plan.has_weights(run) or not files(plan, run).lacking)

    def prepare() -> tuple[Plan, list[RunKey]]:
        _refuse_foreign(settings.out)
        tasks.extend(check_tasks(settings))
        plan = plan_finetune(settings)
        held_out.update({name: _held_out(name, path) for name, path in plan.held_out.items()})
        _link_runs(plan)
        return plan, [run for run in chosen if not is_whole(plan, run)]

    def score(label: str, model: LanguageModel, benchmark: Benchmark) -> Scores:
        is_task = all(benchmark is not one for one in held_out.values())
        scores = evaluate_benchmark(replace(model, chat=is_task), benchmark, label)
        return scores if is_task else replace(scores, kind="domain", dimension="")

    with join_world(settings.train.device) as world:
        plan, left = world.once(prepare)
        diverged: set[Path] = set()
        for run in left:
            _train(plan, run, world, diverged)
    if not world.leader:
        return None
    states = {run: plan.state(run) for run in settings.runs}
    scores = {}
    for run in filter(lambda run: states[run] == "finished", settings.runs):
        if (own := files(plan, run)).sets and (run in chosen or not own.lacking):
            load = partial(plan.bases[run.model].language_model, plan.tuned(run), settings.train.device)
            scores[run] = own.complete(load, partial(score, run.label))
    report = write_report(plan, states, scores)
    raise_if_diverged([run.label for run in chosen if states[run] == "failed"], report)
    return report


def export_finetuned(
    settings: Finetune,
    folder: str | Path,
    arm: str | None = None,
    seed: int | None = None,
    model: str | None = None,
) -> None:
    """Write a finished run (by default, the first) as a Hugging Face folder, with its chat template."""
    folder = Path(folder)
    refuse_occupied(folder)
    run, plan = choose_runs(settings.runs, arm=arm, seed=seed, model=model)[0], plan_finetune(settings)
    if (state := plan.state(run)) != "finished":
        raise UserError(f"{run.label} is {state} with these settings; run the command without --export first")
    if not plan.has_weights(run):
        raise UserError(f"{plan.tuned(run)}: has no checkpoint of its last step; delete it, and train again")
    export(plan.bases[run.model], plan.tuned(run), folder)


def _train(plan: Plan, run: RunKey, world: World, diverged: set[Path]) -> None:
    stages, records, tuned = plan.stages[run.model, run.arm], plan.records(run), None
    for number, (planned, record) in enumerate(zip(stages, records[1:], strict=True), 1):
        if record.folder in diverged:
            return
        job = Job(
            label=run.label + f", stage {number}" * (len(stages) > 1),
            record=record,
            settings=planned.settings,
            feed=SampleFeed(planned.portions, planned.settings.seq_len, run.seed),
            make_engine=partial(plan.bases[run.model].engine, tuned, planned.settings, world),
            until=planned.settings.steps,
            write_ledger=partial(_write_ledger, record, [part.label for part in planned.stage.data]),
            before_steps=partial(before_tuning, record),
            compared=plan.compared(planned),
            unit="samples",
        )
        try:
            train(job, world, wait=True)
        except Diverged as divergence:
            note(str(divergence))
            diverged.add(record.folder)
            return
        tuned = record.folder


def _in_the_way(path: Path) -> UserError:
    return UserError(f"{path}: is in the way, and `moemix finetune` did not write it; choose another out")


def _refuse_foreign(out: Path) -> None:
    """A study's runs are folders, where ours are links, and a report that has no stages is not ours."""
    runs = (run for run in (*out.glob("*/seed-*"), *out.glob("*/*/seed-*")) if not run.is_symlink())
    found = [record for run in runs for record in run.glob(RECORD)]
    if not (out / "_stages").exists():
        found += [*out.glob("report.html"), *out.glob("results.json")]
    if found:
        raise _in_the_way(found[0])


def _link_runs(plan: Plan) -> None:
    """Point each run's name at its last stage, unless a name leads to work done with other settings."""
    links = {plan.settings.out / run.label: plan.records(run)[-1] for run in plan.settings.runs}
    for name, record in links.items():
        if name.exists() and not name.is_symlink():
            raise _in_the_way(name)
        replace(record, folder=name).refuse_if_stale()
    with locked(plan.settings.out / "_stages", wait=True):
        for name, record in links.items():
            name.parent.mkdir(parents=True, exist_ok=True)
            name.unlink(missing_ok=True)
            name.symlink_to(os.path.relpath(record.folder.resolve(), name.parent.resolve()))


def _write_ledger(record: Record, labels: list[str], samples: dict[str, int]) -> None:
    parts = [{"data": label, "samples": samples.get(str(number), 0)} for number, label in enumerate(labels)]
    write_json(record.folder / "ledger.json", {"parts": parts}, LEDGER_VERSION)


def _held_out(name: str, path: Path) -> Benchmark:
    """Its prompts are already in the format of training."""
    task = Task(name="held-out", source=str(path), prompt="{{prompt}}", answer="{{response}}", separator="")
    task = task.model_copy(update={"name": name})  # a set may have the name of a built-in task
    return Benchmark(task, load_items(task), False)
