"""Kernels that make and merge the operands of matmuls: casts, sums, SwiGLU and FP8 transposes.

An FP8 scale is a power of two taken from the values at hand, so there is no history to checkpoint.
"""

# Triton gives annotations its own meaning, so kernels go without.
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..memory import TILE
from .plan import Plan, whole_tiles

FP8 = torch.float8_e4m3fn


class Rows(NamedTuple):
    """A matmul operand: FP8 in whole tiles with a scale for each row, or bf16 with none."""

    data: Tensor
    scale: Tensor | None


def empty_rows(count: int, width: int, like: Tensor, fp8: bool) -> Rows:
    """For a kernel to write `count` rows. Those that fill up FP8's last tile are zero."""
    if not fp8:
        return Rows(like.new_empty(count, width), None)
    scale = like.new_empty(whole_tiles(count), dtype=torch.float32)
    data = like.new_empty(len(scale), width, dtype=FP8)
    if count % TILE:
        data[count:].zero_()
        scale[count:].zero_()
    return Rows(data, scale)


def per_row(width: int) -> dict[str, int]:
    """Launch settings for a program that holds one whole row."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(16, max(2, block // 512))}


@triton.jit
def _scale_for(top):
    """The smallest power of two that brings `top` within e4m3."""
    bits = (tl.maximum(top, 1e-20) * (1 / 448)).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def row_scale(scales, row, magnitudes):
    """Store the row's scale, and return its inverse."""
    scale = 1.0
    if scales is not None:
        scale = _scale_for(tl.max(magnitudes))
        tl.store(scales + row, scale)
    return 1.0 / scale


@triton.jit
def store_row(v, out, scales, row, W: tl.constexpr):
    """Write fp32 values, which are zero past W, as a row of an operand."""
    cols = tl.arange(0, v.shape[0])
    tl.store(out + row * W + cols, v * row_scale(scales, row, tl.abs(v)), cols < W)


@triton.jit
def _cast(
    x, row_of_choice, padding, out, scales, tokens, K: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr
):
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if token < tokens:
        rows = ()  # all are loaded before the first store, behind which they would wait
        for k in tl.static_range(K):
            row = token if row_of_choice is None else tl.load(row_of_choice + token * K + k)
            rows += (row,)  # type: ignore[assignment]
        v = tl.load(x + token * W + cols, cols < W, 0.0).to(tl.float32)
        for k in tl.static_range(K):
            store_row(v, out, scales, rows[k], W)
    elif padding is not None:
        store_row(tl.zeros((BLOCK,), tl.float32), out, scales, tl.load(padding + token - tokens), W)


def cast(x: Tensor, fp8: bool, plan: Plan | None = None) -> Rows:
    """x [T, W] as an operand. With a plan, a token is read once for all its rows, and padding is zero."""
    x, (tokens, width) = x.contiguous(), x.shape
    if plan is None and not fp8:
        return Rows(x, None)
    out = empty_rows(len(plan.choice_of_row) if plan else tokens, width, x, fp8)
    places, top_k = ((plan.row_of_choice, plan.padding), plan.top_k) if plan else ((None, None), 1)
    _cast[(tokens + (len(plan.padding) if plan else 0),)](
        x, *places, *out, tokens, top_k, width, **per_row(width)
    )
    return out


@triton.jit
def _tile(height, W: tl.constexpr):
    """This program's 128 × 128 tile: its rows, and its offsets in a matrix and in the transpose."""
    across: tl.constexpr = (W + 127) // 128
    rows = (tl.program_id(0) // across).to(tl.int64) * 128 + tl.arange(0, 128)[:, None]
    cols = (tl.program_id(0) % across).to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    return rows, cols < W, rows * W + cols, cols * height + rows


@triton.jit
def _transpose(x, scales, top, out, height, W: tl.constexpr):
    rows, inside, at, turned_at = _tile(height, W)
    v = tl.load(x + at, inside).to(tl.float32) * (tl.load(scales + rows) / tl.load(top))
    tl.store(out + turned_at, v, inside)


def transpose(x: Rows) -> Rows:
    """FP8 matmuls need the summed axis contiguous. The rows' scales fold into one, as exponent shifts."""
    assert x.scale is not None
    height, width = x.data.shape
    out = Rows(x.data.new_empty(width, height), x.scale.max())
    grid = (height // TILE * triton.cdiv(width, TILE),)
    _transpose[grid](*x, out.scale, out.data, height, width, num_warps=8)
    return out


@triton.jit
def _cast_weight(x, top, low, turned, scales, height, W: tl.constexpr):
    rows, inside, at, turned_at = _tile(height, W)
    inside = inside & (rows < height)
    scale = _scale_for(tl.load(top))
    v = (tl.load(x + at, inside) * (1.0 / scale)).to(low.dtype.element_ty)
    tl.store(low + at, v, inside)
    tl.store(turned + turned_at, v, inside)
    if tl.program_id(0) == 0:
        tl.store(scales, scale)


def cast_weight(matrix: Tensor, low: Tensor, turned: Tensor, scale: Tensor) -> None:
    """Write an fp32 matrix in FP8, in both layouts, with one scale."""
    height, width = matrix.shape
    grid = (triton.cdiv(height, TILE) * triton.cdiv(width, TILE),)
    top = torch.linalg.vector_norm(matrix, torch.inf)
    _cast_weight[grid](matrix, top, low, turned, scale, height, width, num_warps=8)


@triton.jit
def _swiglu(
    h, gates, choice_of_row, a, a_scale, da, dh, dh_scale, dgates, F: tl.constexpr, BLOCK: tl.constexpr
):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = cols < F
    if gates is None:
        live, weight = inside, 1.0
    else:
        choice = tl.load(choice_of_row + row)
        live, weight = inside & (choice >= 0), tl.load(gates + choice, choice >= 0, 0.0)
    gate = tl.load(h + row * 2 * F + cols, live, 0.0).to(tl.float32)
    up = tl.load(h + row * 2 * F + F + cols, live, 0.0).to(tl.float32)
    if da is not None:
        d = tl.load(da + row * F + cols, live, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    store_row(silu * up * weight, a, a_scale, row, F)
    if da is not None:
        if gates is not None:
            tl.store(dgates + choice, tl.sum(d * silu * up), choice >= 0)
        dgate, dup = d * weight * up * (sigmoid + silu * (1 - sigmoid)), d * weight * silu
        inverse = row_scale(dh_scale, row, tl.maximum(tl.abs(dgate), tl.abs(dup)))
        tl.store(dh + row * 2 * F + cols, dgate * inverse, inside)
        tl.store(dh + row * 2 * F + F + cols, dup * inverse, inside)


def swiglu(h: Tensor, gates: Tensor | None, plan: Plan | None, fp8: bool) -> Rows:
    """silu(gate) · value for h [R, 2F], times each row's routing gate. Padding rows come out as zero."""
    rows, width = len(h), h.shape[1] // 2
    a, choices = empty_rows(rows, width, h, fp8), plan.choice_of_row if plan else None
    _swiglu[(rows,)](h, gates, choices, *a, None, None, None, None, width, **per_row(width))
    return a


def swiglu_backward(
    h: Tensor, gates: Tensor | None, plan: Plan | None, fp8: bool, da: Tensor
) -> tuple[Rows, Rows, Tensor | None]:
    """What `swiglu` gave, made again, and the gradients of h and of the gates."""
    rows, width = len(h), h.shape[1] // 2
    a, dh = empty_rows(rows, width, h, fp8), empty_rows(rows, 2 * width, h, fp8)
    choices, dgates = plan.choice_of_row if plan else None, None if gates is None else torch.empty_like(gates)
    _swiglu[(rows,)](h, gates, choices, *a, da, *dh, dgates, width, **per_row(width))
    return a, dh, dgates


@triton.jit
def _combine(y, row_of_choice, x, out, K: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if x is not None:
        total += tl.load(x + token * D + cols, cols < D).to(tl.float32)
    for k in tl.static_range(K):
        total += tl.load(y + tl.load(row_of_choice + token * K + k) * D + cols, cols < D).to(tl.float32)
    tl.store(out + token * D + cols, total, cols < D)


def combine(y: Tensor, plan: Plan | None, tokens: int, x: Tensor | None = None) -> Tensor:
    """[T, D]: the sum of each token's rows, and of x. It gathers, so that the order of a sum is fixed."""
    if plan is None:
        return y[:tokens] if x is None else x + y[:tokens]
    width = y.shape[1]
    out = y.new_empty(tokens, width)
    _combine[(tokens,)](y, plan.row_of_choice, x, out, plan.top_k, width, **per_row(width))
    return out
