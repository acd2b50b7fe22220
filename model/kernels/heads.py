"""The norm and rotation of each head of q and k. A head is held as its two halves, which rotate together."""

# Triton gives annotations its own meaning, so kernels go without.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..ops import Heads
from .matmul import Gpu
from .norms import EPS
from .rows import Rows, empty_rows, row_scale


def _warps(heads: int, size: int) -> int:
    return min(16, max(1, triton.next_power_of_2(heads) * size // 512))


@triton.jit
def _places(H: tl.constexpr, HALF: tl.constexpr):
    """Where the first halves of H heads lie in a token's row, and which of the block's heads exist."""
    heads = tl.arange(0, triton.next_power_of_2(H))[:, None]
    return heads * 2 * HALF + tl.arange(0, HALF)[None, :], heads < H


@triton.jit
def _halves(x, H: tl.constexpr, HALF: tl.constexpr):
    at, inside = _places(H, HALF)
    return tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(x + at + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(x, halves, factor, H: tl.constexpr, HALF: tl.constexpr):
    at, inside = _places(H, HALF)
    tl.store(x + at, halves[0] * factor, inside)
    tl.store(x + at + HALF, halves[1] * factor, inside)


@triton.jit
def _normed(halves):
    lo, hi = halves
    inverse = tl.rsqrt(tl.sum(lo * lo + hi * hi, 1) / (2 * lo.shape[1]) + EPS)[:, None]
    return lo * inverse, hi * inverse, inverse


@triton.jit
def _norm_rotate(x, gain, cos, sin, out, angles, STRIDE: tl.constexpr, H: tl.constexpr, HALF: tl.constexpr):
    token, half = tl.program_id(0), tl.arange(0, HALF)[None, :]
    angle, token = (token % angles).to(tl.int64) * HALF + half, token.to(tl.int64)
    halves, c, s = _halves(x + token * STRIDE, H, HALF), tl.load(cos + angle), tl.load(sin + angle)
    lo, hi, _ = _normed(halves)
    lo, hi = lo * tl.load(gain + half), hi * tl.load(gain + half + HALF)
    _store_halves(out + token * (H * 2 * HALF), (lo * c - hi * s, hi * c + lo * s), 1.0, H, HALF)


def norm_rotate(qkv: Tensor, q_gain: Tensor, k_gain: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    def rotated(x: Tensor, gain: Tensor) -> Tensor:
        out, (count, size), angles = x.new_empty(x.shape), x.shape[2:], heads.cos.shape[:2].numel()
        _norm_rotate[(len(qkv),)](
            x, gain, heads.cos, heads.sin, out, angles, qkv.shape[1], count, size // 2,
            num_warps=_warps(count, size),
        )  # fmt: skip
        return out

    q, k, v = heads.split(qkv)
    return rotated(q, q_gain), rotated(k, k_gain), v


@triton.jit
def _undo(x, dout, gain, dgain, cos, sin):
    """The gradient of some heads, and `dgain` with each one's part added."""
    half = tl.arange(0, x[0].shape[1])[None, :]
    c, s = tl.load(cos + half), tl.load(sin + half)
    lo, hi, inverse = _normed(x)
    d_lo, d_hi = dout[0] * c + dout[1] * s, dout[1] * c - dout[0] * s
    dgain = dgain[0] + d_lo * lo, dgain[1] + d_hi * hi
    d_lo, d_hi = d_lo * gain[0], d_hi * gain[1]
    mean = tl.sum(d_lo * lo + d_hi * hi, 1)[:, None] / (2 * lo.shape[1])
    return ((d_lo - lo * mean) * inverse, (d_hi - hi * mean) * inverse), dgain


@triton.jit
def _top(halves):
    return tl.max(tl.maximum(tl.abs(halves[0]), tl.abs(halves[1])), 1)


@triton.jit
def _norm_rotate_backward(
    qkv, q_gain, k_gain, cos, sin, dq, dk, dv, dqkv, scales, dgains, tokens, angles,
    H: tl.constexpr, G: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = 2 * HALF
    q_zeros, k_zeros = _places(H, HALF)[0] * 0.0, _places(G, HALF)[0] * 0.0
    q_w, q_dw = _halves(q_gain, 1, HALF), (q_zeros, q_zeros)
    k_w, k_dw = _halves(k_gain, 1, HALF), (k_zeros, k_zeros)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token, angle = tl.cast(number, tl.int64), tl.cast(number % angles, tl.int64) * HALF
        at = token * ((H + 2 * G) * SIZE)
        q, k = _halves(qkv + at, H, HALF), _halves(qkv + at + H * SIZE, G, HALF)
        q_d, k_d = _halves(dq + token * (H * SIZE), H, HALF), _halves(dk + token * (G * SIZE), G, HALF)
        v_d = _halves(dv + token * (G * SIZE), G, HALF)
        tl.debug_barrier()  # or the compiler delays some of these loads, and memory is waited for twice
        q_d, q_dw = _undo(q, q_d, q_w, q_dw, cos + angle, sin + angle)
        k_d, k_dw = _undo(k, k_d, k_w, k_dw, cos + angle, sin + angle)
        inverse = row_scale(scales, token, tl.maximum(_top(q_d), tl.max(tl.maximum(_top(k_d), _top(v_d)))))
        _store_halves(dqkv + at, q_d, inverse, H, HALF)
        _store_halves(dqkv + at + H * SIZE, k_d, inverse, G, HALF)
        _store_halves(dqkv + at + (H + G) * SIZE, v_d, inverse, G, HALF)
    dgains += tl.program_id(0) * 2 * SIZE
    _store_halves(dgains, (tl.sum(q_dw[0], 0)[None, :], tl.sum(q_dw[1], 0)[None, :]), 1.0, 1, HALF)
    _store_halves(dgains + SIZE, (tl.sum(k_dw[0], 0)[None, :], tl.sum(k_dw[1], 0)[None, :]), 1.0, 1, HALF)


def norm_rotate_backward(
    gpu: Gpu, qkv: Tensor, q_gain: Tensor, k_gain: Tensor, heads: Heads, douts: Sequence[Tensor], fp8: bool
) -> tuple[Rows, Tensor]:
    """From the gradients of q, k and v, that of qkv as an operand, and the two gains' [2, d].

    A program holds all of a token's heads, since FP8's scale is of the whole row.
    """
    tokens, width, size = *qkv.shape, len(q_gain)
    warps = _warps(max(heads.queries, 2 * heads.keys), size)
    # Registers let about 16 warps share a processor, so these are three waves.
    dqkv, parts = empty_rows(tokens, width, qkv, fp8), q_gain.new_empty(48 // warps * gpu.processors, 2, size)
    _norm_rotate_backward[(len(parts),)](
        qkv, q_gain, k_gain, heads.cos, heads.sin, *(dout.contiguous() for dout in douts), *dqkv, parts,
        tokens, heads.cos.shape[:2].numel(), heads.queries, heads.keys, size // 2, num_warps=warps,
    )  # fmt: skip
    return dqkv, parts.sum(0)
