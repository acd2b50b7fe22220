"""Follows the steps one behind, so that the host never leaves the GPU idle to read a number."""

import math
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.errors import UserError
from ..model.ops import matmul
from ..model.stats import Totals, summarise
from .engine import Step
from .logs import Logs
from .settings import TrainSettings

HISTOGRAMS = 20  # in a run
# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Diverged(UserError):
    """The loss or the gradient is no longer finite."""


def raise_if_diverged(failed: list[str], report: Path) -> None:
    """End a study whose report is written, if these runs are missing from it."""
    if failed:
        raise Diverged(f"{len(failed)} runs diverged, such as {failed[0]}. {report} leaves them out")


@cache
def peak_flops(device: torch.device) -> float:
    """What MFU is a share of: the data sheet's figure, or else the best of a few large matmuls."""
    on_gpu = device.type == "cuda"
    for name, tflops in PEAK_TFLOPS.items():
        if on_gpu and name in torch.cuda.get_device_name(device):
            return tflops * 1e12
    side = 8192 if on_gpu else 1024
    matrix = torch.ones(side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)

    def seconds(multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
        began = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        return time.perf_counter() - began

    libraries: list[Callable] = [torch.mm, matmul]  # a step on the CPU uses both
    return 2 * side**3 / min(map(seconds, libraries * 5))


class Moment:
    """When the device finishes the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self.clock = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self.event is not None:
            self.event.record()

    def since(self, earlier: "Moment") -> float:
        """Wait for this moment, and give the seconds from an earlier one."""
        if self.event is None or earlier.event is None:
            return self.clock - earlier.clock
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


class Monitor:
    def __init__(
        self,
        label: str,
        settings: TrainSettings,
        domains: list[str],
        logs: Logs | None,
        advance: Callable[[str], None],
        peak_tokens_per_s: float,
        device: torch.device,
    ) -> None:
        self.settings, self.domains, self.logs, self.advance = settings, domains, logs, advance
        self.label, self.peak_tokens_per_s = label, peak_tokens_per_s
        self.device = device
        self._waiting: tuple[Step, list[Tensor], Moment] | None = None
        self._counts: Any = 0
        self._last = Moment(device)

    def add(self, step: Step, totals: Totals, grad_norm: Tensor) -> None:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in (grad_norm, *totals)]
        copied = Moment(self.device)
        self.catch_up()
        self._waiting = step, copies, copied
        if self.device.type == "cpu":
            self.catch_up()

    def catch_up(self) -> None:
        """Log the last step, and raise `Diverged` if it was not finite."""
        if not self._waiting:
            return
        (step, (grad_norm, *parts), copied), self._waiting = self._waiting, None
        seconds, self._last = copied.since(self._last), copied
        totals, rate = Totals(*parts), float(step.size.tokens) / seconds
        values = summarise(totals, self.domains) | {
            "grad_norm": grad_norm.item(),
            "lr": step.lr,
            "alpha": step.alpha,
            "tokens_per_s": rate,
            "mfu": rate / self.peak_tokens_per_s,
        }
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(
                    f"{self.label}: {name} is {value} at step {step.number}, which is not finite. "
                    "The run has stopped, and its earlier checkpoints are kept. Try a lower train.lr"
                )
        self.advance(f"loss {values['loss']:.3f}")
        if not self.logs:
            return
        self.logs.scalars(step.number, values)
        self._counts += totals.counts.numpy()
        if totals.counts.numel() and step.number % math.ceil(self.settings.steps / HISTOGRAMS) == 0:
            self.logs.expert_counts(step.number, self._counts, self.domains)
            self._counts = 0
