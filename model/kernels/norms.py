"""The residual stream's norm. Going backward, programs stride over the tokens, and each leaves its own
part of the gain's gradient."""

# Triton gives annotations its own meaning, so kernels go without.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..config import NORM_EPS
from .matmul import Gpu
from .rows import Rows, empty_rows, per_row, store_row

EPS = tl.constexpr(NORM_EPS)


@triton.jit
def _norm(x, delta, gain, total, normed, scales, D: tl.constexpr, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * D + cols, cols < D
    v = tl.load(x + at, inside, 0.0)
    if delta is not None:
        v = (v.to(tl.float32) + tl.load(delta + at, inside, 0.0).to(tl.float32)).to(v.dtype)
        tl.store(total + at, v, inside)
    v = v.to(tl.float32)
    store_row(
        v * tl.rsqrt(tl.sum(v * v) / D + EPS) * tl.load(gain + cols, inside, 0.0), normed, scales, token, D
    )


def norm(x: Tensor, gain: Tensor, delta: Tensor | None = None, fp8: bool = False) -> tuple[Tensor, Rows]:
    """x + delta, and its norm."""
    tokens, width = x.shape
    total, normed = None if delta is None else torch.empty_like(x), empty_rows(tokens, width, x, fp8)
    _norm[(tokens,)](x, delta, gain, total, *normed, width, **per_row(width))
    return x if total is None else total, normed


@triton.jit
def _norm_backward(
    x, gain, dnormed, carried, dx, low, scales, dgain, tokens, D: tl.constexpr, BLOCK: tl.constexpr
):
    cols = tl.arange(0, BLOCK)
    inside = cols < D
    w, dw = tl.load(gain + cols, inside, 0.0), tl.zeros((BLOCK,), tl.float32)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(number, tl.int64)
        at = token * D + cols
        v = tl.load(x + at, inside, 0.0).to(tl.float32)
        d = tl.load(dnormed + at, inside, 0.0).to(tl.float32)
        total = 0.0 if carried is None else tl.load(carried + at, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(v * v) / D + EPS)
        v *= inverse
        dw += d * v
        total += (d * w - v * (tl.sum(d * w * v) / D)) * inverse
        tl.store(dx + at, total, inside)
        if low is not None:
            store_row(total, low, scales, token, D)
    tl.store(dgain + tl.program_id(0) * D + cols, dw, inside)


def norm_backward(
    gpu: Gpu, x: Tensor, gain: Tensor, dnormed: Tensor, carried: Tensor | None = None, low: Rows | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of x, with `carried` added, and of the gain. That of x is also written to `low`."""
    block = triton.next_power_of_2(len(gain))
    warps = min(16, max(2, block // 256))
    # 32 warps for each processor: at a narrow width, fewer would leave memory waiting.
    dx, parts = torch.empty_like(x), gain.new_empty(32 // warps * gpu.processors, len(gain))
    _norm_backward[(len(parts),)](
        x, gain, dnormed.contiguous(), None if carried is None else carried.contiguous(), dx,
        *(low or (None, None)), parts, *x.shape, block, num_warps=warps,
    )  # fmt: skip
    return dx, parts.sum(0)
