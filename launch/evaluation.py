"""Score a study's runs on held-out text and tasks, and keep each result under the name of what made it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..common.errors import UserError
from ..common.files import Unreadable, digest, remove
from ..common.parts import stamp
from ..common.progress import note, progress
from ..common.settings import suggest
from ..data_mix.pool import Pool
from ..eval.grading import check_graders
from ..eval.scores import Scores
from ..eval.settings import EvalSettings, split_group
from ..eval.tasks.items import Benchmark, load_benchmarks
from ..eval.tasks.reading import task_files
from ..train.record import saved_steps
from .plan import StudyData
from .runs import Run, last_step, load_run_model, run_record, run_state, study_runs
from .study import Study

if TYPE_CHECKING:
    from .finetuning.settings import Finetune

METHOD = 1  # raise it when a change to scoring makes stored scores out of date
Chosen = TypeVar("Chosen")
_last_read: dict[object, list[Benchmark]] = {}


class ScoreFiles:
    """One model's scores, each in a file named by all that decides it. A damaged one counts as missing."""

    def __init__(
        self, folder: Path, identity: Any, tasks: Sequence[Benchmark], domains: Mapping[str, Pool | Benchmark]
    ) -> None:
        named = {f"domain-{name}": one for name, one in domains.items()}
        named |= {f"task-{one.task.name}": one for one in tasks}
        self.sets = {
            folder / f"{name}-{digest([METHOD, identity, one.fingerprint])}.json": one
            for name, one in named.items()
        }
        self.stored: dict[Path, Scores] = {}
        for path in self.sets:
            with suppress(Unreadable):
                self.stored[path] = Scores.load(path)

    @property
    def lacking(self) -> list[Path]:
        return [path for path in self.sets if path not in self.stored]

    def complete(self, load: Callable[[], Any], score: Callable[[Any, Any], Scores]) -> list[Scores]:
        """All the scores. If any is lacking, the model is loaded, and `score(model, set)` is stored."""
        model = load() if self.lacking else None
        for path in self.lacking:
            self.stored[path] = score(model, self.sets[path])
            self.stored[path].save(path)
        return [self.stored[path] for path in self.sets]


def check_tasks(study: "Study | Finetune") -> list[Benchmark]:
    """Refuse, before any training, tasks that cannot be read or graded here, and unknown primary groups."""
    benchmarks = _benchmarks(study.eval)
    check_graders(benchmarks)
    groups = {one.task.name: {item.group for item in one.items} for one in benchmarks}
    for metric, group in map(split_group, study.primary):
        known = groups.get(metric.partition("/")[0], set())
        if group and (group not in known or len(known) < 2):
            hint = (
                suggest(group, sorted(known))
                if len(known) > 1
                else f"its items are one group, so write {metric}"
            )
            raise UserError(f"primary: {metric} has no group {group!r}; {hint}")
    return benchmarks


def choose_runs(runs: list[Chosen], **wanted: str | int | None) -> list[Chosen]:
    """The runs whose `arm`, `seed` and `model` match all that are given."""
    for kind, name in wanted.items():
        known = dict.fromkeys(str(getattr(run, kind)) for run in runs)
        if not (runs := [run for run in runs if name in (None, getattr(run, kind))]):
            hint = suggest(str(name), known) if any(known) else "the file has no list of `models`"
            raise UserError(f"there is no {kind} {name!r}; {hint}")
    return runs


def evaluate_study(study: Study, data: StudyData) -> None:
    """Make the scores that the finished runs still lack."""
    check_tasks(study)
    for run in study_runs(study):
        if run_state(study, data, run) == "finished":
            evaluate_run(study, data, run)


def run_scores(study: Study, data: StudyData, run: Run, step: int | None = None) -> list[Scores]:
    """The stored scores that are current, of the last step or of `step`."""
    return list(_score_files(study, data, run, step).stored.values())


def lacks_scores(study: Study, data: StudyData, run: Run) -> bool:
    return bool(_score_files(study, data, run).lacking)


def forget_scores(run: Run, after: int) -> None:
    for folder in run.folder.glob("scores/step-" + "[0-9]" * 8):
        if int(folder.name[5:]) > after:
            remove(folder)


def evaluate_run(study: Study, data: StudyData, run: Run, step: int | None = None) -> list[Scores]:
    """All scores of one checkpoint, making and storing those that it lacks."""
    step, corpus, seq_len = step or last_step(study, run), data.corpus, study.train.seq_len
    run_record(study, data, run).refuse_if_stale()

    def load() -> Any:
        note(f"{run.label}: evaluating step {step:,}")
        return load_run_model(run, step, study.train.device)

    def score(network: Any, chosen: Pool | Benchmark) -> Scores:
        from ..eval.evaluate import evaluate_benchmark
        from ..eval.held_out import score_documents
        from ..eval.language_model import from_network

        if isinstance(chosen, Benchmark):
            model = from_network(network, corpus.tokenizer_file, corpus.eos, seq_len)
            return evaluate_benchmark(model, chosen, run.label)
        documents, sizes = list(map(chosen.document, range(len(chosen)))), corpus.byte_lengths(chosen)
        with progress(f"{run.label} {chosen.domain}", "tokens", chosen.tokens - len(chosen)) as advance:
            return score_documents(network, chosen.domain, documents, sizes, seq_len, advance)

    return _score_files(study, data, run, step).complete(load, score)


def evaluate_checkpoints(
    study: Study, data: StudyData, runs: Sequence[Run], steps: Sequence[int] = (), every: bool = False
) -> Iterator[tuple[Run, int, list[Scores]]]:
    """The scores of these steps, of `every` checkpoint that the runs keep, or else of their last step."""
    check_graders(_benchmarks(study.eval))
    for run in runs:
        state = run_state(study, data, run)
        if state == "missing" or (state in ("unfinished", "failed") and not (steps or every)):
            note(f"{run.label} is {state}, so it is left out")
            continue
        for step in saved_steps(run.folder) if every else steps or [last_step(study, run)]:
            yield run, step, evaluate_run(study, data, run, step)


def _score_files(study: Study, data: StudyData, run: Run, step: int | None = None) -> ScoreFiles:
    folder = run.folder / "scores" / f"step-{step or last_step(study, run):08d}"
    identity = run_record(study, data, run).identity
    return ScoreFiles(folder, identity, _benchmarks(study.eval), data.corpus.held_out)


def _benchmarks(settings: EvalSettings) -> list[Benchmark]:
    """Read once for all runs, and again only if a file has changed."""
    key = settings.model_dump_json(), *map(stamp, task_files(settings))
    if key not in _last_read:
        _last_read.clear()
        _last_read[key] = load_benchmarks(settings)
    return _last_read[key]
