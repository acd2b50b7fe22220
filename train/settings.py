"""The `train:` and `engine:` settings, and the schedules that follow from them."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..common.settings import Count, Settings
from ..model.config import ModelConfig

Fraction = Annotated[float, Field(ge=0, lt=1)]

# These decide how the steps are computed and stored, and not what they compute.
NEUTRAL = {"micro_batch", "recompute", "cuda_graph", "checkpoint_every", "keep_checkpoints", "device"}


class TrainSettings(Settings):
    tokens: Count
    seq_len: Annotated[Count, Field(le=2**20)]
    batch_size: Annotated[Count, Field(le=2**20)]
    lr: float = Field(gt=0)
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    final_lr: float = Field(0.0, ge=0)
    warmup_steps: int | None = Field(None, ge=0)
    routing_warmup_steps: int | None = Field(None, ge=0)
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    weight_decay: float = Field(0.1, ge=0)
    clip: float = Field(1.0, gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    kernels: Literal["auto", "reference", "triton"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    micro_batch: Count | None = None
    recompute: bool | None = None
    cuda_graph: bool = True  # where it can be used
    checkpoint_every: Count | None = None
    keep_checkpoints: int = Field(2, ge=0)  # 0 keeps all

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.steps:
            raise ValueError(
                f"{self.tokens:,} tokens are under one step: batch_size × seq_len = {self.step_tokens:,}"
            )
        for name in ("warmup_steps", "routing_warmup_steps"):
            if (given := self._warmup(getattr(self, name))) > self.steps:
                raise ValueError(f"{name} is {given:,}, but the run has only {self.steps:,} steps")
        if self.final_lr and self.schedule == "constant":
            raise ValueError("final_lr needs schedule: cosine or linear")
        if self.final_lr > self.lr:
            raise ValueError(f"final_lr {self.final_lr} is above lr {self.lr}")
        return self

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def steps(self) -> int:
        return self.tokens // self.step_tokens

    def _warmup(self, given: int | None) -> int:
        return self.steps // 12 if given is None else given

    def lr_at(self, step: int) -> float:
        """Steps count from 1. A decay reaches `final_lr` just after the last step, so that none is idle."""
        warmup = self._warmup(self.warmup_steps)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - warmup - 1) / (self.steps - warmup)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.final_lr + (self.lr - self.final_lr) * left[self.schedule]

    def alpha_at(self, step: int) -> float:
        """The learned share of the routing logits."""
        return min(step / max(self._warmup(self.routing_warmup_steps), 1), 1.0)

    def saves_at(self, step: int) -> bool:
        return step % (self.checkpoint_every or max(self.steps // 20, 100)) == 0

    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=NEUTRAL) | {
            "tokens": self.steps * self.step_tokens,
            "warmup_steps": self._warmup(self.warmup_steps),
            "routing_warmup_steps": self._warmup(self.routing_warmup_steps),
        }


class EngineSettings(Settings):
    shorthand: ClassVar[str | None] = "name"

    name: Annotated[Literal["builtin", "megatron"], BeforeValidator(lambda name: str(name).lower())] = (
        "builtin"
    )
    expert_parallel: Count = 1
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    fp8_recipe: Literal["tensorwise", "blockwise", "mxfp8"] = "tensorwise"

    def check(self, model: ModelConfig, train: TrainSettings) -> None:
        """Raise ValueError for what could train on no machine."""
        changed = self.model_dump(exclude_defaults=True, exclude={"name"})
        if self.name != "megatron":
            if changed:
                raise ValueError(f"engine.{next(iter(changed))} needs engine.name: megatron")
            return
        if train.kernels == "triton":
            raise ValueError("train.kernels: triton is for the built-in engine; with megatron, use auto")
        if "fp8_recipe" in changed and train.precision != "fp8":
            raise ValueError("engine.fp8_recipe needs train.precision: fp8")
        for size, name, whole in (
            ("expert_parallel", "model.experts", model.experts),
            ("pipeline_parallel", "model.layers", model.layers),
            ("tensor_parallel", "model.kv_heads", model.kv_heads),
            ("tensor_parallel", "model.expert_width", model.expert_width),
            ("tensor_parallel", "train.seq_len", train.seq_len),
        ):
            if whole % getattr(self, size):
                raise ValueError(f"engine.{size} ({getattr(self, size)}) should divide {name} ({whole})")

    def identity(self, train: TrainSettings) -> dict[str, Any]:
        """What this adds to a run's identity. The parallel sizes change nothing beyond rounding."""
        if self.name == "builtin":
            return {}
        return {"engine": self.name} | ({"fp8_recipe": self.fp8_recipe} if train.precision == "fp8" else {})
