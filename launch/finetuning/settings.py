"""The fine-tuning file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ...code_data.perturb.kinds import KINDS
from ...common.llm import LLMSettings
from ...common.settings import Count, LocalPath, Name, Settings, load_settings
from ...data_mix.sources import Location
from ...eval.results import RunKey
from ...eval.settings import EvalSettings, split_group
from ...train.finetune.settings import Tuning
from ..study import Seeds, as_list, check_comparisons, check_folders, check_known


class BaseSettings(Settings):
    """A Hub name, a Hugging Face folder, or a study file with the choice of one of its runs."""

    shorthand = "source"
    source: Location
    arm: str | None = None
    seed: int | None = Field(None, ge=0)
    model: str | None = None

    @property
    def is_study(self) -> bool:
        return self.source.lower().endswith((".yaml", ".yml"))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_study and (self.arm, self.seed, self.model) != (None, None, None):
            raise ValueError("arm, seed and model choose a run, so source should be a study's .yaml file")
        return self


class DataSet(Settings):
    shorthand = "source"
    source: LocalPath
    group_field: str | None = None  # records that share its value are held out together


class Part(Settings):
    shorthand = "set"
    set: str
    where: dict[str, Annotated[list[str], BeforeValidator(as_list)]] = Field(default_factory=dict)
    perturb: str | None = None
    share: float | None = Field(None, gt=0)  # of the stage's samples; by default, as the parts' sizes

    @property
    def label(self) -> str:
        filters = (f"{field}: {' or '.join(values)}" for field, values in self.where.items())
        return ", ".join(filter(None, (self.set, *filters, self.perturb)))


class Stage(Settings):
    shorthand = "data"
    data: Annotated[list[Part], BeforeValidator(as_list)] = Field(min_length=1)
    samples: Count | None = None  # by default, as many as the shares allow with none repeated
    train: Tuning = Field(default_factory=Tuning)  # changes to the file's `train`

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({part.share is None for part in self.data}) > 1:
            raise ValueError("give a share to every part of data, or to none")
        return self


class Finetune(Settings):
    out: LocalPath
    model: BaseSettings | None = None
    models: dict[Name, BaseSettings] = Field(default_factory=dict)
    sets: dict[Name, DataSet] = Field(min_length=1)
    held_out: int = Field(200, ge=0)  # conversations of each set
    train: Tuning = Field(default_factory=Tuning)
    arms: dict[Name, Annotated[list[Stage], BeforeValidator(as_list)]] = Field(min_length=1, max_length=1000)
    seeds: Seeds = Field([0])
    llm: LLMSettings | None = None  # writes the generated perturbations
    eval: EvalSettings = Field(default_factory=EvalSettings)
    compare: list[tuple[str, str]] = Field(default_factory=list)
    primary: list[str] = Field(default_factory=list)
    margin: float | None = Field(None, gt=0)

    @property
    def bases(self) -> dict[str, BaseSettings]:
        return {"": self.model} if self.model else self.models

    @property
    def runs(self) -> list[RunKey]:
        return [RunKey(model, arm, seed) for model in self.bases for arm in self.arms for seed in self.seeds]

    @property
    def parts(self) -> list[Part]:
        return [part for stages in self.arms.values() for stage in stages for part in stage.data]

    def tuning(self, stage: Stage) -> Tuning:
        shared, own = (train.model_dump(exclude_unset=True) for train in (self.train, stage.train))
        return Tuning(**shared | own)

    @field_validator("models", "arms", "sets")
    @classmethod
    def _distinct(cls, named: dict[str, Any]) -> dict[str, Any]:
        check_folders(named)
        return named

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.model) == bool(self.models):
            raise ValueError("give either model, such as HuggingFaceTB/SmolLM2-135M, or named models")
        if inside := [name for name, one in self.sets.items() if self.out.is_relative_to(one.source)]:
            raise ValueError(f"out lies in sets.{inside[0]}, so the results would be read as data")
        check_comparisons(self.compare, self.arms)
        metrics = [*(f"bpb/{name}" for name in self.sets), *self.eval.metrics()]
        check_known("metric in primary:", (split_group(name)[0] for name in self.primary), metrics)
        for name, stages in self.arms.items():
            for stage in stages:
                check_known(f"set in arms.{name}:", (part.set for part in stage.data), self.sets)
                kinds = (part.perturb for part in stage.data if part.perturb)
                check_known(f"perturbation in arms.{name}:", kinds, KINDS)
                if self.tuning(stage).device != self.train.device:
                    raise ValueError(f"arms.{name}: set device in the file's own `train`")
        return self


def load_finetune(path: Path | str, overrides: Sequence[str] | None = None) -> Finetune:
    """Read and check a fine-tuning file, with overrides such as `train.epochs=1`."""
    return load_settings(Finetune, Path(path), overrides or ())
