"""The `eval` section of a study, and the settings of one task."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..common.files import expand_home
from ..common.llm import LLMSettings
from ..common.settings import Count, LocalPath, Name, Settings, load_settings, settings_folder, suggest
from ..data_mix.sources import Location
from .tasks.templates import SLOT, check_template

DIMENSIONS = ("general_knowledge", "programming", "mathematics", "reasoning", "professional_knowledge")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


Template = Annotated[str, AfterValidator(check_template)]
Words = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]


@cache
def built_in(files: tuple[str, ...] = (*DIMENSIONS, "fine_tuning")) -> dict[str, dict[str, Any]]:
    """The settings of each built-in task."""
    folder = Path(__file__).with_name("tasks")
    return {
        name: {"dimension": file, "stem": name, **settings}
        for file in files
        for name, settings in yaml.safe_load((folder / f"{file}.yaml").read_bytes()).items()
    }


class Task(Settings):
    """A built-in task's name, with any changes to it, or a task of your own. See docs/evaluation.md."""

    shorthand = "name"

    name: Name
    like: str | None = None  # the built-in task whose settings are the defaults
    dimension: Name = "other"

    source: Location | None = None
    hub: str | None = None  # the dataset to use when there is neither a source nor an eval.folder
    stem: str | None = None  # how its files in eval.folder are named
    subset: Words = Field(default_factory=list)
    split: str = "test"
    revision: str | None = None
    layout: Literal["arc", "codeforces", "codemmlu", "livecodebench", "mathbench", "mbpp"] | None = None

    prompt: Template
    separator: str | None = None  # before an answer; by default a space, unless the prompt ends in one
    answer: Template | None = None
    choices: Annotated[list[Template], BeforeValidator(_listed)] = Field(default_factory=list)
    label: Template | None = None
    id: Template | None = None
    group: Template | None = None
    groups: Words = Field(default_factory=list)

    shots: int = Field(0, ge=0, le=100)
    shots_source: Location | None = None
    shots_split: str | None = None
    shots_by_group: bool = False

    grader: Literal["exact", "math", "program", "cases", "prediction", "instructions", "judge"] | None = None
    gold: Template | None = None  # what the grader compares with; by default, the answer
    program: Template | None = None
    judges: Annotated[list[LLMSettings], BeforeValidator(_listed)] = Field(default_factory=list)
    replies: LocalPath = Field(Path(".judges.sqlite"), validate_default=True)  # the judges' cache
    stop: Words = Field(default_factory=lambda: ["\n\n"])
    max_tokens: Count = 256
    temperature: float = Field(0, ge=0)
    samples: int = Field(1, ge=1, le=1000)
    pass_at: int = Field(1, ge=1)
    seconds: float = Field(10, gt=0, le=600)  # for each run of generated code

    @classmethod
    def expand(cls, values: dict[str, Any]) -> dict[str, Any]:
        base = str(values.get("like") or values.get("name"))
        if base in built_in():
            return built_in()[base] | values
        if base in DIMENSIONS and "prompt" not in values:
            raise ValueError(f"{base} is a dimension, which takes no settings; name one of its tasks")
        if values.get("like") or ("name" in values and "prompt" not in values):
            hint = "" if values.get("like") else " (A task of your own needs a source and a prompt.)"
            raise ValueError(f"unknown task {base!r}; {suggest(base, [*built_in(), *DIMENSIONS])}{hint}")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        faults = {
            "give a source: a file, folder, glob or Hub dataset": not (self.source or self.stem),
            "with choices, give either the right one's label or its text as answer": (
                self.choices and bool(self.label) == bool(self.answer)
            ),
            "a task with choices is graded by likelihood, so it has no grader": self.choices and self.grader,
            "the prompt needs a field, such as {{question}}": not SLOT.search(self.prompt),
            "a label needs choices": self.label and not self.choices,
            "give an answer, choices or a grader": not (self.answer or self.choices or self.grader),
            "this grader needs an answer or a gold": (
                self.grader in ("exact", "math") and not (self.answer or self.gold)
            ),
            "`grader: program` and a program go together": (self.grader == "program") != bool(self.program),
            "`grader: judge` and judges: [{server: URL, model: NAME}] go together": (
                (self.grader == "judge") != bool(self.judges)
            ),
            "each judge needs a model of its own": len({j.model for j in self.judges}) < len(self.judges),
            "judges grade one sample, with no gold answer": self.judges and (self.samples > 1 or self.answer),
            "shots need an answer to show": self.shots and not (self.answer or self.choices),
            "groups and shots_by_group need a group": (self.groups or self.shots_by_group) and not self.group,
            "pass_at cannot exceed samples": self.pass_at > self.samples,
            "several samples need a temperature above 0": self.samples > 1 and not self.temperature,
        }
        if fault := next((cause for cause, found in faults.items() if found), None):
            raise ValueError(fault)
        return self

    @property
    def has_answers(self) -> bool:
        return bool(self.answer or self.choices)

    @property
    def accuracy_name(self) -> str:
        if self.judges:
            return "judge"
        runs_code = self.grader in ("program", "cases")
        return f"pass@{self.pass_at}" if runs_code or self.pass_at > 1 else "accuracy"

    def generates(self, asked: bool) -> bool:
        """A task with no gold answer has no other score, so it always does."""
        return bool(self.grader) and (asked or not self.has_answers)

    def metrics(self, generate: bool) -> list[str]:
        names = {"bpb": self.has_answers, self.accuracy_name: self.choices or self.generates(generate)}
        return [f"{self.name}/{name}" for name, given in names.items() if given]


class EvalSettings(Settings):
    tasks: list[Task] = Field(default_factory=list, max_length=1000)
    folder: LocalPath | None = None  # holds the built-in tasks' files, in place of the Hub
    limit: Count | None = None  # items of each task
    generate: bool = False  # also the metrics that need generated answers

    @field_validator("tasks", mode="before")
    @classmethod
    def _open(cls, entries: Any, info: ValidationInfo) -> Any:
        """A YAML file stands for its task, and a dimension for its tasks on the Hub that are not listed."""
        if not isinstance(entries := _listed(entries), list):
            return entries
        tasks: list[Any] = []
        entries = [
            load_settings(Task, settings_folder(info) / expand_home(entry))
            if isinstance(entry, str) and entry.lower().endswith((".yaml", ".yml"))
            else entry
            for entry in entries
        ]
        listed = [dict(entry).get("name") if isinstance(entry, dict | Task) else entry for entry in entries]
        for entry in entries:
            if entry in DIMENSIONS:
                tasks += [
                    name for name, task in built_in((entry,)).items() if "hub" in task and name not in listed
                ]
            else:
                tasks.append(entry)
        return tasks

    @field_validator("tasks")
    @classmethod
    def _distinct(cls, tasks: list[Task]) -> list[Task]:
        names = [task.name for task in tasks]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"{twice} is there twice; for a variant, write {{name: other, like: {twice}}}")
        return tasks

    def metrics(self) -> list[str]:
        """The names of the tasks' and dimensions' metrics, known before any item is read."""
        own = [(task, metric) for task in self.tasks for metric in task.metrics(self.generate)]
        means = (
            f"dimension[{task.dimension}]/{'bpb' if m.endswith('/bpb') else 'accuracy'}" for task, m in own
        )
        return [*(metric for _, metric in own), *dict.fromkeys(means)]


def split_group(metric: str) -> tuple[str, str | None]:
    """`math[Level 5]/bpb` is `math/bpb` on the group `Level 5`."""
    parts = re.fullmatch(r"(?!dimension\[)([^\[]+)\[(.+)\](/[^/]+)", metric)
    return (parts[1] + parts[3], parts[2]) if parts else (metric, None)
