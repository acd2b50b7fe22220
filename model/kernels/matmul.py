"""Matmuls by a weight: one matrix, or with a plan, the matrix of each tile's expert.

Tensor descriptors read zeros and write nothing past an edge, so a width need not fill its last tile.
From Hopper on they are made on the host and use TMA. For Ampere, Triton turns them into ordinary loads,
which it vectorises and pipelines only if it knows the strides: so there the kernel makes them.
"""

# Triton gives annotations its own meaning, so kernels go without.
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..memory import TILE
from ..weight import Weight
from .plan import Plan
from .rows import Rows, transpose

# Hopper cuts a sum of FP8 products to 13 bits as it goes, so a long one shrinks: by 2% over 32,768 rows.
# So an expert's gradient is added into fp32 after this many.
STRETCH = tl.constexpr(4096)


class Gpu(NamedTuple):
    major: int  # of its compute capability
    processors: int


def _blocks(gpu: Gpu, tensor: Tensor, *shape: int) -> TensorDescriptor | Tensor:
    return TensorDescriptor.from_tensor(tensor, list(shape)) if gpu.major >= 9 else tensor


@triton.jit
def _described(x, height, WIDTH: tl.constexpr, BH: tl.constexpr, BW: tl.constexpr):
    return tl.make_tensor_descriptor(x, [height, WIDTH], [WIDTH, 1], [BH, BW])


@triton.jit
def _matmul(
    a, a_scale, b, b_scale, c, expert_of_tile, bounds, rows,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BACKWARD: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    if not TMA:
        a, c = _described(a, rows, K, 128, BK), _described(c, rows, N, 128, BN)
        b = _described(b, E * K, N, BK, BN) if BACKWARD else _described(b, E * N, K, BN, BK)
    across: tl.constexpr = (N + BN - 1) // BN
    if bounds is not None:
        rows = tl.load(bounds + E)
    for tile in tl.range(tl.program_id(0), rows // 128 * across, PROGRAMS, flatten=True):
        m, n = tile // across * 128, tile % across * BN
        expert = 0 if bounds is None else tl.load(expert_of_tile + tile // across)
        acc = tl.zeros((128, BN), tl.float32)
        for k in range(0, K, BK):
            if not BACKWARD:
                w = b.load([expert * N + n, k]).T
            elif a_scale is not None:
                w = b.load([n, expert * K + k]).T
            else:
                w = b.load([expert * K + k, n])
            acc = tl.dot(a.load([m, k]), w, acc)
        if a_scale is not None:
            acc *= (tl.load(a_scale + m + tl.arange(0, 128)) * tl.load(b_scale))[:, None]
        c.store([m, n], acc.to(c.dtype))


def matmul(gpu: Gpu, a: Rows, weight: Weight, plan: Plan | None, backward: bool = False) -> Tensor:
    """a @ weight.T, or a @ weight going backward. Rows past the last expert's stay unwritten."""
    fp8 = a.scale is not None
    if plan is None and not fp8:
        return a.data @ (weight.low if backward else weight.low.T)
    (rows, k), n = a.data.shape, weight.master.shape[-1 if backward else -2]
    bn, bk = 256 if gpu.major == 9 else 128, 128 if fp8 else 64  # 128 × 256 needs Hopper's shared memory
    matrix = weight.turned if backward and weight.turned is not None else weight.low
    b = _blocks(gpu, matrix, *((bk, bn) if backward and not fp8 else (bn, bk)))
    out = a.data.new_empty(rows, n, dtype=weight.ops.dtype)
    tiles, bounds, experts = (
        (plan.expert_of_tile, plan.bounds, len(weight.master)) if plan else (None, None, 1)
    )
    _matmul[(gpu.processors,)](
        _blocks(gpu, a.data, TILE, bk), a.scale, b, weight.scale, _blocks(gpu, out, TILE, bn),
        tiles, bounds, rows, experts, n, k, backward, bn, bk, gpu.processors, gpu.major >= 9,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _expert_gradient(
    dy, dy_scale, x, x_scale, grad, bounds,
    N: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The sums are deterministic: where a last tile overlaps the next expert's first, it adds zeros."""
    k, n, expert = tl.program_id(0) * 128, tl.program_id(1) * 128, tl.program_id(2)
    start, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    acc = tl.zeros((128, 128), tl.float32)
    if dy_scale is not None:
        # Pipelined, this loop would take so much shared memory that a processor held one program, not two.
        for first in tl.range(start, end, STRETCH, num_stages=1):
            acc = tl.zeros_like(acc)
            for row in range(first, tl.minimum(first + STRETCH, end), BK):
                acc = tl.dot(dy.load([n, row]), x.load([k, row]).T, acc)
            grad.atomic_add([expert * N + n, k], acc * (tl.load(dy_scale) * tl.load(x_scale)))
    elif TMA:
        for row in range(start, end, BK):
            acc = tl.dot(dy.load([row, n]).T, x.load([row, k]), acc)
        grad.atomic_add([expert * N + n, k], acc)
    else:
        # A descriptor would not load its transposed blocks ahead, and would fence the GPU for each atomic.
        ks, ns = k + tl.arange(0, 128)[None, :], n + tl.arange(0, 128)[:, None]
        for row in range(start, end, BK):
            rows = tl.cast(row, tl.int64) + tl.arange(0, BK)
            turned = tl.load(dy + rows[None, :] * N + ns, ns < N)
            acc = tl.dot(turned, tl.load(x + rows[:, None] * K + ks, ks < K), acc)
        own = grad + expert.to(tl.int64) * N * K
        tl.atomic_add(own + ns * K + ks, acc, (ns < N) & (ks < K), sem="relaxed")


def add_gradient(gpu: Gpu, weight: Weight, dy: Rows, x: Rows, plan: Plan | None) -> None:
    """Add dy.T @ x, over each expert's rows, straight into the weight's fp32 gradient."""
    grad, fp8 = weight.gradient(), x.scale is not None
    if fp8:
        dy, x = transpose(dy), transpose(x)
    if plan is not None:
        experts, n, k = grad.shape
        bk, warps, stages = (128, 4, 3) if fp8 else (64, 8, 4) if gpu.major == 9 else (32, 8, 3)
        _expert_gradient[(triton.cdiv(k, TILE), triton.cdiv(n, TILE), experts)](
            _blocks(gpu, dy.data, bk, TILE), dy.scale, _blocks(gpu, x.data, bk, TILE), x.scale,
            _blocks(gpu, grad.view(-1, k), TILE, TILE), plan.bounds,
            n, k, bk, gpu.major >= 9, num_warps=warps, num_stages=stages,
        )  # fmt: skip
    elif dy.scale is not None and x.scale is not None:
        grad += torch._scaled_mm(dy.data, x.data.T, dy.scale, x.scale, out_dtype=torch.float32)
    else:
        weight.ops.add_product(grad, dy.data.T, x.data)
