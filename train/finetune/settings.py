"""The `train:` settings of a fine-tuning stage."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from ...common.settings import Count
from ..settings import Fraction, TrainSettings

DERIVED = {"tokens": "epochs or max_steps", "warmup_steps": "warmup", "routing_warmup_steps": "warmup"}


class Tuning(TrainSettings):
    """The defaults are those of "On Code-Induced Reasoning in LLMs", and transformers' where it is silent."""

    epochs: float = Field(2, gt=0, le=1000)
    max_steps: Count | None = None  # in place of epochs
    warmup: Fraction = 0.1  # the share of the steps
    seq_len: Annotated[Count, Field(ge=2, le=2**20)] = 2048
    batch_size: Annotated[Count, Field(le=2**20)] = 64  # samples, however many rows they fill
    lr: float = Field(1e-5, gt=0)
    schedule: Literal["constant", "cosine", "linear"] = "cosine"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: float = Field(0.0, ge=0)
    keep_checkpoints: int = Field(1, ge=0)
    cuda_graph: bool = False  # the rows of a step vary
    tokens: Count = Field(2**61, exclude=True)  # until `resolve` knows the samples

    @classmethod
    def expand(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name in filter(values.__contains__, DERIVED):
            raise ValueError(f"fine-tuning has no {name}; give {DERIVED[name]}")
        return values

    def resolve(self, samples: int, seq_len: int) -> TrainSettings:
        """The loop's settings. The last step is filled up from the next epoch."""
        steps = self.max_steps or math.ceil(round(self.epochs * samples, 6) / self.batch_size)
        return TrainSettings(
            **self.model_dump(exclude={"epochs", "max_steps", "warmup", "seq_len", *DERIVED}),
            seq_len=seq_len,
            tokens=steps * self.batch_size * seq_len,
            warmup_steps=min(round(self.warmup * steps), steps - 1),
            routing_warmup_steps=0,
        )
