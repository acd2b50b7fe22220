"""Cross entropy, with its gradient written over the logits.

It works in base 2, and masks only a row's last block. Else its instructions take longer than its memory does.
"""

# Triton gives annotations its own meaning, so kernels go without.
# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _last_block(logits, cols, V: tl.constexpr, STRIDE: tl.constexpr):
    # The mask ends at the padded STRIDE, which keeps the load vectorised when V is odd.
    return tl.where(cols < V, tl.load(logits + cols, cols < STRIDE).to(tl.float32), -1e30)


@triton.jit
def _add_odds(v, top, total):
    new_top = tl.maximum(top, tl.max(v) * LOG2_E)
    return new_top, total * tl.exp2(top - new_top) + tl.sum(tl.exp2(v * LOG2_E - new_top))


@triton.jit
def _cross_entropy(
    logits, targets, losses,
    V: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    row, cols, last = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), WHOLE + tl.arange(0, LAST)
    logits += row * STRIDE
    target, top, total = tl.load(targets + row).to(tl.int32), -1e30, 0.0
    scored = target >= 0
    picked = tl.load(logits + target, scored, 0.0).to(tl.float32)
    for start in range(0, WHOLE, BLOCK):
        top, total = _add_odds(tl.load(logits + start + cols).to(tl.float32), top, total)
    top, total = _add_odds(_last_block(logits, last, V, STRIDE), top, total)
    log_sum = top + tl.log2(total)
    tl.store(losses + row, tl.where(scored, log_sum / LOG2_E - picked, 0.0))

    log_sum = tl.where(scored, log_sum, float("inf"))
    tl.store(logits + last, tl.exp2(_last_block(logits, last, V, STRIDE) * LOG2_E - log_sum), last < STRIDE)
    for start in range(0, WHOLE, BLOCK):
        at = logits + start + cols
        tl.store(at, tl.exp2(tl.load(at).to(tl.float32) * LOG2_E - log_sum))
    tl.debug_barrier()  # another thread has just written this place
    tl.store(logits + target, tl.exp2(picked * LOG2_E - log_sum) - 1, scored)


def cross_entropy(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    rows, stride = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(16384, triton.next_power_of_2(stride))
    whole = (vocab - 1) // block * block
    _cross_entropy[(rows,)](
        logits, targets.contiguous(), losses, vocab, stride, block, whole,
        triton.next_power_of_2(stride - whole), num_warps=max(4, block // 1024),
    )  # fmt: skip
    return losses, logits
