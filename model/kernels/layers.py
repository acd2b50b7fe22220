"""The forward and backward passes of a block's parts.

A part ends only where a tensor must exist in bf16. Inside it, the kernel that makes a matmul's operand
writes it in the matmul's precision.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..ops import Heads
from ..weight import Weight
from .heads import norm_rotate, norm_rotate_backward
from .matmul import add_gradient, matmul
from .norms import norm, norm_backward
from .plan import Plan
from .rows import Rows, cast, combine, empty_rows, swiglu, swiglu_backward

if TYPE_CHECKING:
    from .ops import TritonOps

Gradients = tuple[Tensor | None, ...]


def _linear_backward(ops: "TritonOps", weight: Weight, dy: Rows, x: Rows) -> Tensor:
    """Add to the weight's gradient, and return that of x."""
    add_gradient(ops.gpu, weight, dy, x, None)
    return matmul(ops.gpu, dy, weight, None, backward=True)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, ops: "TritonOps") -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.ops = ops
        return norm(x, gain)[1].data

    @staticmethod
    def backward(ctx: Any, dnormed: Tensor) -> Gradients:
        x, gain = ctx.saved_tensors
        dx, dgain = norm_backward(ctx.ops.gpu, x, gain, dnormed)
        return dx, dgain, None


class EnterAttention(torch.autograd.Function):
    """x passes through, so that its two gradients are added inside the norm's kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, q_gain: Tensor, k_gain: Tensor, weight: Weight, heads: Heads,
        ops: "TritonOps",
    ) -> tuple[Tensor, ...]:  # fmt: skip
        _, normed = norm(x, gain, fp8=ops.fp8)
        qkv = matmul(ops.gpu, normed, weight, None)[: len(x)]
        ctx.save_for_backward(x, gain, q_gain, k_gain, qkv, *normed)
        ctx.rest = weight, heads, ops
        return x.view_as(x), *norm_rotate(qkv, q_gain, k_gain, heads)

    @staticmethod
    def backward(ctx: Any, carried: Tensor, *douts: Tensor) -> Gradients:
        (weight, heads, ops), (x, gain, q_gain, k_gain, qkv, *normed) = ctx.rest, ctx.saved_tensors
        dqkv, dgains = norm_rotate_backward(ops.gpu, qkv, q_gain, k_gain, heads, douts, ops.fp8)
        dnormed = _linear_backward(ops, weight, dqkv, Rows(*normed))
        return *norm_backward(ops.gpu, x, gain, dnormed, carried), *dgains, None, None, None


class LeaveAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, attended: Tensor, gain: Tensor, weight: Weight, ops: "TritonOps"
    ) -> tuple[Tensor, Tensor]:
        rows = cast(attended, ops.fp8)
        x, normed = norm(x, gain, matmul(ops.gpu, rows, weight, None))
        ctx.save_for_backward(x, gain, *rows)
        ctx.rest = weight, ops
        return x, normed.data

    @staticmethod
    def backward(ctx: Any, carried: Tensor, dnormed: Tensor) -> Gradients:
        (weight, ops), (x, gain, *rows) = ctx.rest, ctx.saved_tensors
        low = empty_rows(len(x), len(gain), x, True) if ops.fp8 else None
        dx, dgain = norm_backward(ops.gpu, x, gain, dnormed, carried, low)
        dattended = _linear_backward(ops, weight, low or Rows(dx, None), Rows(*rows))
        return dx, dattended[: len(x)], dgain, None, None


class RouterLogits(torch.autograd.Function):
    """x passes through, so that its two gradients are added inside one matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, ops: "TritonOps") -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.rest = weight, ops
        return ops.product(x, weight.low.T).view(len(x), -1, len(weight.master)).sum(1), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor, dx: Tensor) -> Gradients:
        (weight, ops), dlogits = ctx.rest, dlogits.to(dx.dtype)
        ops.add_product(weight.gradient(), dlogits.T, ctx.saved_tensors[0])
        return dx.addmm_(dlogits, weight.low[: dlogits.shape[1]]), None, None


class FeedForward(torch.autograd.Function):
    """The up projection of the experts, or without a plan of a dense layer, and the whole backward pass.

    The gates are applied before the down projection, and SwiGLU is made again going backward,
    so only the up projection and its input are stored.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, normed: Tensor, gates: Tensor | None, plan: Plan | None, up: Weight,
        down: Weight, ops: "TritonOps",
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        rows = cast(normed, ops.fp8, plan)
        h = matmul(ops.gpu, rows, up, plan)
        # In bf16 the rows are made again: at a high top_k, they would cost a smaller micro-batch.
        ctx.save_for_backward(h, gates, *(rows if ops.fp8 else (normed, None)))
        ctx.rest = plan, up, down, ops
        ctx.mark_non_differentiable(h)
        ctx.set_materialize_grads(False)
        return x.view_as(x), h

    @staticmethod
    def backward(ctx: Any, dy: Tensor, unused: None) -> Gradients:
        assert unused is None  # zeros in its place would cost a pass over memory
        (plan, up, down, ops), (h, gates, x, scale) = ctx.rest, ctx.saved_tensors
        drows = cast(dy, ops.fp8, plan)
        a, dh, dgates = swiglu_backward(
            h, gates, plan, ops.fp8, matmul(ops.gpu, drows, down, plan, backward=True)
        )
        add_gradient(ops.gpu, down, drows, a, plan)
        del drows, a
        add_gradient(ops.gpu, up, dh, Rows(x, scale) if ops.fp8 else cast(x, False, plan), plan)
        dnormed = combine(matmul(ops.gpu, dh, up, plan, backward=True), plan, len(dy))
        return dy, dnormed, dgates, None, None, None, None


class AddDownProjection(torch.autograd.Function):
    """The rest of FeedForward's forward pass. Recomputation ends at the last tensor stored, so skips this."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, h: Tensor, gates: Tensor | None, plan: Plan | None, down: Weight,
        ops: "TritonOps",
    ) -> Tensor:  # fmt: skip
        return combine(matmul(ops.gpu, swiglu(h, gates, plan, ops.fp8), down, plan), plan, len(x), x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return dy, None, None, None, None, None


def add_feed_forward(
    x: Tensor, normed: Tensor, gates: Tensor | None, plan: Plan | None, up: Weight, down: Weight,
    ops: "TritonOps",
) -> Tensor:  # fmt: skip
    x, h = FeedForward.apply(x, normed, gates, plan, up, down, ops)
    return AddDownProjection.apply(x, h, gates, plan, down, ops)
