"""A study's runs: where each lies, what decides it, and how far it has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.errors import UserError
from ..common.settings import suggest
from ..data_mix.mixture import Mixture
from ..train.record import Record, State, saved_steps
from .plan import StudyData
from .study import Study

if TYPE_CHECKING:
    from ..model.network import Transformer

TRUNK = "_trunk"  # no arm's name begins so


@dataclass(frozen=True)
class Run:
    model: str  # empty unless the study has `models`
    arm: str
    seed: int
    folder: Path

    @classmethod
    def of(cls, study: Study, model: str, arm: str, seed: int) -> "Run":
        return cls(model, arm, seed, study.out / model / arm / f"seed-{seed}")

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.model, self.arm, self.folder.name)))

    @property
    def ledger(self) -> Path:
        return self.folder / "ledger.json"

    @property
    def arguments(self) -> list[str]:
        """What picks this run on the command line."""
        return ["--arm", self.arm, "--seed", str(self.seed), *(["--model", self.model] if self.model else [])]


def study_runs(study: Study, trunks: bool = False) -> list[Run]:
    """Models × arms × seeds, or with `trunks`, the runs from which those branch."""
    arms = ([TRUNK] if study.branch_step else []) if trunks else list(study.arms)
    return [
        Run.of(study, model, arm, seed)
        for model in study.model_configs
        for arm in arms
        for seed in study.seeds
    ]


def find_run(study: Study, arm: str | None = None, seed: int | None = None, model: str | None = None) -> Run:
    """One run. The arm defaults to the baseline, and the seed and model to the study's first."""
    arm = next(iter(study.arms)) if arm is None else arm  # an unset shell variable is not the baseline
    model = next(iter(study.model_configs)) if model is None else model
    if arm not in study.arms and not (arm == TRUNK and study.branch_step):
        raise UserError(f"unknown arm {arm!r}; {suggest(arm, study.arms)}")
    if model not in study.model_configs:
        hint = suggest(model, study.models) if study.models else "this study has no list of `models`"
        raise UserError(f"unknown model {model!r}; {hint}")
    return Run.of(study, model, arm, study.seeds[0] if seed is None else seed)


def trunk_of(study: Study, run: Run) -> Run:
    return Run.of(study, run.model, TRUNK, run.seed)


def last_step(study: Study, run: Run) -> int:
    return study.branch_step if run.arm == TRUNK else study.train.steps


def saved_step(study: Study, run: Run) -> int:
    """The step of a run's last checkpoint, or else of its trunk's, or else 0."""
    trunk = saved_steps(trunk_of(study, run).folder) if study.branch_step else []
    return max(saved_steps(run.folder) or trunk, default=0)


def run_mixture(data: StudyData, run: Run) -> Mixture:
    return data.mixture(None if run.arm == TRUNK else run.arm, run.seed)


def run_record(study: Study, data: StudyData, run: Run) -> Record:
    settings = {
        "tokenizer": data.corpus.tokenizer_fingerprint,
        "vocab_size": data.corpus.vocab_size,
        "model": study.model_configs[run.model].model_dump(mode="json", exclude={"preset"}),
        "train": study.train.identity(),
        "seed": run.seed,
        "branch_step": study.branch_step,
        "mixture": run_mixture(data, run).identity(last_step(study, run) * study.train.batch_size),
    }
    return Record(run.folder, settings | study.engine.identity(study.train))


def run_state(study: Study, data: StudyData, run: Run) -> State:
    return run_record(study, data, run).state()


def load_run_model(run: Run, step: int | None = None, device: str = "auto") -> "Transformer":
    """The model of a run's last checkpoint, or of the one at `step`, ready for inference."""
    from ..train.weights import load_model

    return load_model(run.folder, step, device)
