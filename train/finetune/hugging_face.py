"""A Hugging Face decoder in our engine: no padding, attention by sample, and logits of responses alone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakMethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...model.config import ModelConfig
from ...model.inputs import NOT_SCORED, PADDING, Inputs, StepSize
from ...model.losses import language_loss
from ...model.ops import Ops, choose_ops, matmul
from ...model.stats import Totals, tally
from ...model.weight import Weight
from ..checkpoints import Checkpoint, Checkpoints
from ..data_parallel import ShardedEngine
from ..memory import Fit, explained_shortage
from ..record import saved_steps
from ..settings import TrainSettings
from ..slices import open_slices
from ..world import World

PASS_TOKENS = 2048  # unless micro_batch is given
SHORT = 512  # tokens; up to here, two matmuls are twice as fast as the CPU's fused attention

Hidden = Callable[[Tensor, Tensor, Any], Tensor]  # tokens [B, S], positions [B, S], attention -> [B, S, D]


class HuggingFaceEngine(ShardedEngine):
    """`network` is in fp32 and in eval mode, so without dropout. `hidden` runs it with a given attention."""

    def __init__(self, network: Any, hidden: Hidden, settings: TrainSettings, world: World) -> None:
        fit = Fit(settings.micro_batch or max(PASS_TOKENS // settings.seq_len, 1), bool(settings.recompute))
        precision = choose_ops(world.device, settings.precision, "reference", ModelConfig()).precision
        self.flops_per_token = 6.0 * network.num_parameters()
        with explained_shortage(fit):
            model = Tuned(network.to(world.device), hidden, HeadOps(precision), fit.recompute)
            super().__init__(model, fit, 1, settings, 0, world)


class HeadOps(Ops):
    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """The product is in the operands' precision, as under autocast, and in the total's layout."""
        total += matmul(a, b) if total.is_contiguous() else matmul(b.T.contiguous(), a.T).T


class Tuned(nn.Module):
    blocks = ()  # so gradients are reduced after the last backward pass

    def __init__(self, network: Any, hidden: Hidden, ops: Ops, recompute: bool) -> None:
        from transformers.modeling_layers import GradientCheckpointingLayer

        super().__init__()
        self.network, self.hidden, self.ops = network, hidden, ops
        self.head = Weight(ops, 0)
        self.head.master = network.get_output_embeddings().weight
        for layer in network.modules() if recompute else ():
            if isinstance(layer, GradientCheckpointingLayer):
                # A strong reference would keep these weights on the GPU while the next run loads its own.
                layer.forward = partial(_recomputed, WeakMethod(layer.forward))

    def loss(self, inputs: Inputs, size: StepSize, domains: int, _: None) -> tuple[Tensor, Totals]:
        real, scored = inputs.documents != PADDING, inputs.targets != NOT_SCORED
        lengths = inputs.documents[real].unique_consecutive(return_counts=True)[1].tolist()
        positions = torch.cat([torch.arange(length) for length in lengths]).to(real.device)
        # Each weight is cast once a pass, and the cache would hold a copy of them all despite recomputation.
        with torch.autocast(real.device.type, torch.bfloat16, self.ops.precision == "bf16", False):
            x = self.hidden(inputs.tokens[real][None], positions[None], partial(_attend, lengths))[0]
        x = x[scored[real]].to(self.ops.dtype)
        loss, each = language_loss(self.ops, x, self.head, inputs.targets[scored])
        losses = each.new_zeros(scored.shape).masked_scatter_(scored, each)
        return loss / size.targets, tally(inputs, domains, losses, each.new_zeros(2), [])

    def end_step(self, totals: Totals) -> None:
        """There is no router's state to update."""


def _recomputed(forward: WeakMethod, *arguments: Any, **options: Any) -> Any:
    return checkpoint(forward(), *arguments, use_reentrant=False, **options)


def _attend(lengths: list[int], _: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """One call for each sample, where a mask over the whole row would spend most of its time on zeros."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k.to(v.dtype), v))
    samples = zip(q.to(v.dtype).split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True)
    parts = [_attend_within(*sample, window).transpose(1, 2) for sample in samples]
    return torch.cat(parts, 1).transpose(1, 2)


def _attend_within(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    length = q.shape[2]
    short, window = q.is_cpu and length <= SHORT, window or length
    if not short and length <= window:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    unseen = q.new_full((length, length), -torch.inf)
    bias = unseen.triu(1) + unseen.tril(-window)
    if not short:
        return F.scaled_dot_product_attention(q, k, v, bias)
    return (torch.baddbmm(bias, q[0], k[0].mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v[0])[None]


def read_weights(network: nn.Module, stage: Path) -> None:
    """Give the base model the weights of a stage's last checkpoint."""
    with open_slices(Checkpoint.open(Checkpoints(stage).path(saved_steps(stage)[-1]))) as slices:
        for name, parameter in network.named_parameters():
            slices.read(f"model/network.{name}", parameter)
