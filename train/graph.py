"""Replays whole steps as a CUDA graph: a small model's kernels take less time than their launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..model.inputs import Inputs, StepSize
from ..model.stats import Totals
from .engine import Step

EAGER_STEPS = 2  # before a capture, in which kernels are compiled and tuned


class StepGraph:
    """Takes steps as `take` does. Each step's results are overwritten by the next one's.

    A graph fixes every address and Python number, so all that changes is put in tensors that stay in place.
    """

    def __init__(self, take: Callable[[Step], tuple[Totals, Tensor]], device: torch.device) -> None:
        self.take, self.device, self.stream = take, device, torch.cuda.Stream(device)
        self.kind: tuple[torch.Size, bool] | None = None

    def __call__(self, step: Step) -> tuple[Totals, Tensor]:
        # A capture cannot use the default stream, and the steps before it must use the same one as it does.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            placed = self._place(step)
            if self.taken < EAGER_STEPS:
                self.results = self.take(placed)
            else:
                if self.taken == EAGER_STEPS:
                    # By default, the loader's thread would break the capture by pinning memory.
                    with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                        self.results = self.take(placed)
                self.graph.replay()  # a capture computes nothing
        torch.cuda.current_stream().wait_stream(self.stream)
        self.taken += 1
        return self.results

    def _place(self, step: Step) -> Step:
        values: list[Any] = [step.number, step.lr, step.alpha, *step.inputs, *step.size]
        if (kind := (step.inputs.tokens.shape, step.noisy)) != self.kind:
            self.kind, self.graph = kind, torch.cuda.CUDAGraph()
            self.taken: int = 0
            self.places = [torch.empty_like(torch.as_tensor(value), device=self.device) for value in values]
        values = [
            place.copy_(value, non_blocking=True) if torch.is_tensor(value) else place.fill_(value)
            for place, value in zip(self.places, values, strict=True)
        ]
        number, lr, alpha, *rest = values
        inputs, size = Inputs(*rest[: len(step.inputs)]), StepSize(*rest[len(step.inputs) :])
        return replace(
            step, number=number, lr=lr, alpha=alpha if step.noisy else 1.0, inputs=inputs, size=size
        )
