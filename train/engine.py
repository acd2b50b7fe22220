"""What the training loop asks of an engine."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..model.inputs import Inputs, StepSize
from ..model.stats import Totals
from .checkpoints import Checkpoint, Writer


@dataclass(frozen=True)
class Step:
    """One rank's part of a training step."""

    number: int  # from 1
    inputs: Inputs  # on the host
    first_row: int  # of these inputs, in the global batch
    size: StepSize  # of the global batch
    lr: float
    alpha: float

    @property
    def noisy(self) -> bool:
        """Whether routing is still warming up. In a CUDA graph, alpha is a tensor for as long as it is."""
        return isinstance(self.alpha, Tensor) or self.alpha < 1


class Engine(Protocol):
    description: str
    flops_per_token: float

    def step(self, step: Step) -> tuple[Totals, Tensor]:
        """Update the weights. The totals over all ranks and the gradient's norm stay on the device."""

    def save(self) -> Writer:
        """Copy this rank's state now, for another thread to write."""

    def load(self, checkpoint: Checkpoint) -> None: ...
