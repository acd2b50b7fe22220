"""The language loss and the router's two auxiliary losses."""

from typing import Any

import torch
from torch import Tensor

from .ops import Ops, matmul
from .weight import Weight


def balance_losses(shares: Tensor, probabilities: Tensor) -> Tensor:
    """E · Σᵢ fᵢ·Pᵢ over the last axis: 1 when either is uniform, and E when one expert takes all."""
    return shares.shape[-1] * (shares * probabilities).sum(-1)


def z_losses(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1).square()


def language_loss(ops: Ops, x: Tensor, head: Weight, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross entropy of x [T, D], and each token's (which carries no gradient)."""
    return _HeadLoss.apply(x, head.master, targets, head, ops, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    """Works in chunks and makes the gradients on the way, so that the full logits never exist."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, master: Tensor, targets: Tensor, head: Weight, ops: Ops, training: bool
    ) -> tuple[Tensor, Tensor]:
        matrix, vocab = ops.matrix(head), len(master)  # the matrix may have more rows, of zeros
        losses = x.new_empty(len(x), dtype=torch.float32)
        dx, dmatrix, rows = torch.empty_like(x) if training else None, None, ops.head_rows(master)
        for chunk in (slice(start, start + rows) for start in range(0, len(x), rows)):
            losses[chunk], dlogits = ops.cross_entropy(matmul(x[chunk], matrix.T), targets[chunk], vocab)
            if dx is not None:
                dx[chunk] = matmul(dlogits, matrix)
                if dmatrix is None:
                    dmatrix = ops.product(dlogits.T, x[chunk])
                else:
                    ops.add_product(dmatrix, dlogits.T, x[chunk])
            del dlogits
        ctx.save_for_backward(dx, None if dmatrix is None else dmatrix[:vocab])
        ctx.head = head
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dx, dmaster = ctx.saved_tensors
        # With an axis, the scale stays in fp32; without, it would be rounded to bf16 first.
        dx = torch.mul(dx, scale[None], out=torch.empty_like(dx))
        if dmaster is not None and ctx.head.has_copies:  # as the other kernels do, and in one pass
            ctx.head.gradient().addcmul_(dmaster, scale)
            dmaster = None
        return dx, None if dmaster is None else dmaster * scale, None, None, None, None
