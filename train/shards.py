"""Each rank's slice of a parameter: its fp32 master values and AdamW moments."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from .world import World

ALIGN = 32  # elements, so that kernels can address every slice as they do a whole tensor

# torch 2.13 renamed these, and warns of the names that 2.11 has.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Shard:
    """Every rank computes with, and sums gradients for, the whole parameter, but updates one slice.

    With `refresh`, the model computes with low-precision copies that this function makes, and the
    whole fp32 parameter exists only while it runs.
    """

    def __init__(self, parameter: nn.Parameter, world: World, refresh: Callable[[], None] | None) -> None:
        self.size = count = parameter.numel()
        width = math.ceil(count / (world.size * ALIGN)) * ALIGN
        own = slice(world.rank * width, (world.rank + 1) * width)
        self.world, self.refresh = world, refresh
        self.transient = refresh is not None and world.distributed
        self.span = range(count)[own]  # the slice, less padding
        self.decays = parameter.ndim > 1

        self.whole = parameter.new_zeros(width * world.size)
        self.whole[:count] = parameter.detach().flatten()
        self.whole_grad = torch.zeros_like(self.whole)
        parameter.data = self.whole[:count].view_as(parameter)
        parameter.grad = self.whole_grad[:count].view_as(parameter)

        self.master = self.whole[own].clone() if self.transient else self.whole[own]
        self.grad = self.whole_grad[own]
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.updates = self.master.new_zeros(())  # AdamW counts them here
        self._reduction: dist.Work | None = None
        self._release()

    def start_reducing(self) -> None:
        """Sum the ranks' gradients into each one's slice, in the background and once a step."""
        if self.world.distributed and not self._reduction:
            self._reduction = _reduce_scatter(self.grad, self.whole_grad, async_op=True)

    def finish_reducing(self) -> None:
        if self._reduction:
            self._reduction.wait()
            self._reduction = None

    def share(self) -> None:
        """Give the updated slices to every rank's model."""
        if self.transient:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
        if self.world.distributed:
            _all_gather(self.whole, self.master)
        if self.refresh:
            self.refresh()
        self._release()

    def _release(self) -> None:
        if self.transient:
            self.whole.untyped_storage().resize_(0)

    def state(self) -> dict[str, torch.Tensor]:
        kinds = {"model": self.master, "exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq}
        return {kind: values[: len(self.span)] for kind, values in kinds.items()}
