"""The per-item results of one model on one task or one held-out domain."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import numpy as np

from ..common.files import Unreadable, read_json, write_json

VERSION = 1


@dataclass(eq=False)
class Scores:
    """Every list and array has one entry for each item, in an order that all models share.

    Bits per byte is `bits.sum() / bytes.sum()`. An item with no gold answer has no bits and no bytes.
    """

    name: str
    kind: Literal["domain", "task"]
    ids: list[str]
    dimension: str = ""  # empty for a domain
    groups: list[str] = field(default_factory=list)  # all empty where the items have no groups
    bits: np.ndarray | None = None
    bytes: np.ndarray | None = None
    correct: np.ndarray | None = None  # from 0 to 1
    accuracy_name: str = "accuracy"
    chance: np.ndarray | float = 0.0  # what guessing scores; one number stands for every item
    truncated: int = 0  # the items that the model saw only in part, as they exceed its context
    fewer_shots: int = 0  # the items that lost few-shot examples for that reason
    responses: list[list[str]] | None = None
    ratings: dict[str, list[int]] | None = None  # from 1 to 10, by judge; `correct` is their mean over 10

    def __post_init__(self) -> None:
        self.groups = list(self.groups) or [""] * len(self.ids)
        self._groups = np.array(self.groups, object)
        self.chance = np.zeros(len(self.ids)) + self.chance
        for name, dtype in (("bits", np.float64), ("bytes", np.int64), ("correct", np.float64)):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, np.asarray(values, dtype))

    @property
    def bpb_metric(self) -> str:
        return f"bpb/{self.name}" if self.kind == "domain" else f"{self.name}/bpb"

    @property
    def accuracy_metric(self) -> str:
        return f"{self.name}/{self.accuracy_name}"

    @property
    def group_names(self) -> list[str]:
        """With numbers in their order, so that 800 comes before 1000. One group alone counts as none."""
        names = sorted(set(self.groups), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
        return names if len(names) > 1 else []

    def members(self, group: str | None) -> np.ndarray:
        """Which items are in the group. None stands for all."""
        return np.ones(len(self.ids), bool) if group is None else self._groups == group

    def mean_chance(self, group: str | None = None) -> float:
        return float(np.mean(self.chance, where=self.members(group)))

    def metrics(self, group: str | None = None) -> dict[str, float]:
        """Each metric by its name, over all items or those of one group."""
        chosen, values = self.members(group), {}
        if self.bits is not None and self.bytes is not None and self.bytes[chosen].any():
            values[self.bpb_metric] = float(self.bits[chosen].sum() / self.bytes[chosen].sum())
        if self.correct is not None and chosen.any():
            values[self.accuracy_metric] = float(self.correct[chosen].mean())
        return values

    def save(self, path: str | Path) -> None:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        plain = {
            key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in values.items()
        }
        write_json(Path(path), plain, VERSION)

    @classmethod
    def load(cls, path: str | Path) -> "Scores":
        stored = read_json(Path(path), VERSION)
        with suppress(TypeError, ValueError):  # as from columns of unequal length
            scores = cls(**{item.name: stored[item.name] for item in fields(cls)})
            columns = (scores.bits, scores.bytes, scores.correct, scores.chance, [0] * len(scores.groups))
            if np.isfinite(np.array([column for column in columns if column is not None])).all():
                return scores
        raise Unreadable(f"{path}: does not hold scores")
