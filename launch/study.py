"""The study file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from ..code_data.perturb.kinds import RULES
from ..common.settings import SHORTHAND, Count, LocalPath, Name, Settings, load_settings, suggest
from ..data_mix.arms import Arm, arm_weights
from ..data_mix.executors import ExecutorSettings
from ..data_mix.sources import Domain, HeldOut
from ..data_mix.sweep import Sweep
from ..data_mix.tokenizer import TokenizerSettings
from ..eval.settings import EvalSettings, split_group
from ..model.config import ModelConfig, preset_named
from ..scaffold_classifier.settings import ScaffoldSettings
from ..train.settings import EngineSettings, TrainSettings

# What `train:` leaves out follows the first model's preset. The other presets train as in the paper.
PAPER_TRAINING = {"seq_len": 4096, "batch_size": 2048, "lr": 5e-5}
PRESET_TRAINING = {
    "tiny": {"seq_len": 256, "batch_size": 32, "lr": 1e-3},
    "proxy": {"seq_len": 2048, "batch_size": 128, "lr": 1e-3},
}
RESERVED = ("figures", "report.html", "results.json", "scores.csv", "tables")  # beside the arms' folders


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _preset(model: Any) -> str:
    if isinstance(model, dict):
        model = model.get("preset", model.get(SHORTHAND))
    return preset_named(getattr(model, "preset", model))


def check_folders(names: Iterable[str]) -> None:
    taken: dict[str, str] = {}
    for name in names:
        if name.casefold() in RESERVED:
            raise ValueError(f"{name!r} is reserved for the report's files, so choose another name")
        if (other := taken.get(name.casefold())) is not None:
            raise ValueError(f"{name!r} and {other!r} would share a folder, so choose another name")
        taken[name.casefold()] = name


def check_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; {suggest(name, known)}")


def check_comparisons(pairs: Sequence[tuple[str, str]], arms: Iterable[str]) -> None:
    check_known("arm in compare:", (arm for pair in pairs for arm in pair), arms)
    if any(first == second for first, second in pairs):
        raise ValueError("compare: each pair needs two different arms")


def _no_seed_twice(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("a seed given twice would count as two independent runs")
    return seeds


# Always a list: `seeds: 3` could mean one seed or three.
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]],
    Field(min_length=1, max_length=1000),
    AfterValidator(_no_seed_twice),
]


class StudyArm(Arm):
    scaffold_share: float | None = Field(None, ge=0, le=1)  # None leaves scaffolds their natural share
    scaffold_control: bool = False
    perturb: dict[str, str] = Field(default_factory=dict)  # domain -> the rule that rewrites its code


class Study(Settings):
    out: LocalPath
    data: LocalPath | None = None
    tokenizer: TokenizerSettings
    held_out: HeldOut = Field(default_factory=HeldOut)
    executor: ExecutorSettings = Field(default_factory=ExecutorSettings)
    domains: dict[Name, Domain] = Field(min_length=1, max_length=256)
    scaffolds: ScaffoldSettings | None = None
    model: ModelConfig | None = None
    models: dict[Name, ModelConfig] = Field(default_factory=dict)
    train: TrainSettings
    engine: EngineSettings = Field(default_factory=EngineSettings)
    sweep: Sweep | None = None
    arms: dict[Name, StudyArm] = Field(default_factory=dict, validate_default=True, max_length=1000)
    seeds: Seeds = Field([0])
    branch_at: float | None = Field(None, ge=0, lt=1)
    max_epochs: float = Field(4, gt=0)
    simulate_tokens: Count | None = None
    eval: EvalSettings = Field(default_factory=EvalSettings)
    compare: list[tuple[str, str]] = Field(default_factory=list)
    primary: list[str] = Field(default_factory=list)
    margin: float | None = Field(None, gt=0)

    @property
    def data_folder(self) -> Path:
        return self.data or self.out / "_data"

    @property
    def model_configs(self) -> dict[str, ModelConfig]:
        return {"": self.model} if self.model else self.models

    @property
    def branch_step(self) -> int:
        return round((self.branch_at or 0) * self.train.steps)

    @classmethod
    def expand(cls, values: dict[str, Any]) -> dict[str, Any]:
        models = values.get("models")
        first = next(iter(models.values() if isinstance(models, dict) else as_list(models)), None)
        defaults = PRESET_TRAINING.get(_preset(values.get("model") or first), PAPER_TRAINING)
        train = values.get("train")
        return values | {"train": defaults | train} if isinstance(train, dict) else values

    @field_validator("models", mode="before")
    @classmethod
    def _name_models(cls, models: Any) -> Any:
        """A listed model is named by its preset and changes, as `proxy-experts32`."""
        if not isinstance(models, list):
            return models
        names = []
        for model in models:
            changes = model.items() if isinstance(model, dict) else ()
            parts = sorted(f"{key}{value}" for key, value in changes if key != "preset")
            names.append("-".join([_preset(model), *parts]))
        check_folders(names)
        return dict(zip(names, models, strict=True))

    @field_validator("domains", "models")
    @classmethod
    def _distinct(cls, named: dict[str, Any]) -> dict[str, Any]:
        check_folders(named)
        return named

    @field_validator("arms")
    @classmethod
    def _with_sweep(cls, arms: dict[str, StudyArm], info: ValidationInfo) -> dict[str, StudyArm]:
        swept = sweep.arms() if (sweep := info.data.get("sweep")) else {}
        check_folders([*arms, *swept])
        return (arms or {"full": StudyArm()}) | {name: StudyArm(**arm) for name, arm in swept.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.model) == bool(self.models):
            raise ValueError("give either model, such as `model: tiny`, or a list of models")
        for config in self.model_configs.values():
            self.engine.check(config, self.train)
        if self.branch_at and not 0 < self.branch_step < self.train.steps:
            raise ValueError(f"branch_at: {self.branch_at} of {self.train.steps} steps leaves a phase empty")
        if self.scaffolds:
            check_known("domain in scaffolds:", self.scaffolds.domains_named(), self.domains)
        check_comparisons(self.compare, self.arms)
        metrics = [*(f"bpb/{domain}" for domain in self.domains), *self.eval.metrics()]
        check_known("metric in primary:", (split_group(name)[0] for name in self.primary), metrics)
        for name, arm in self.arms.items():
            try:
                self._check_arm(arm)
            except ValueError as error:
                raise ValueError(f"arms.{name}: {error}") from None
        return self

    def _check_arm(self, arm: StudyArm) -> None:
        weights = arm_weights({name: domain.weight for name, domain in self.domains.items()}, arm)
        check_known("domain in perturb:", arm.perturb, self.domains)
        check_known("rule in perturb:", arm.perturb.values(), RULES)
        if absent := [domain for domain in arm.perturb if not weights[domain]]:
            raise ValueError(f"it has no {absent[0]} tokens to perturb")
        if arm.scaffold_share is None and not arm.scaffold_control:
            return
        if not self.scaffolds:
            raise ValueError("scaffold settings need a `scaffolds:` section that says how to pick them")
        if not weights.get(self.scaffolds.domain):
            raise ValueError(f"it has no {self.scaffolds.domain} tokens to take scaffolds from")


def load_study(path: Path | str, overrides: Sequence[str] | None = None) -> Study:
    """Read and check a study file, with overrides such as `train.tokens=10M`."""
    return load_settings(Study, Path(path), overrides or ())
