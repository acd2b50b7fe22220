"""The kernels' rounding in plain PyTorch, so that a CPU can tell what FP8 does to training.

Every operand of the blocks' matmuls gets the kernels' formats and scales, forward and backward.
Sums are in fp32, so Hopper's shorter accumulator for FP8 is left out.
"""

import torch
import torch.nn.functional as F
from moemix.model.ops import Ops, matmul


def to_fp8(x, top):
    scale = (top.clamp(min=1e-20) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float().mul_(scale)


def rounded(x, fp8, by_row=False):
    x = x.float()
    if not fp8:
        return x.bfloat16().float()
    return to_fp8(x, x.abs().amax(-1, keepdim=True) if by_row else x.abs().max())


class RoundedMatmul(torch.autograd.Function):
    """Runs of `counts` rows, each by its own matrix of [E, N, K]."""

    @staticmethod
    def forward(ctx, x, master, counts, fp8):
        x, matrices = rounded(x, fp8, by_row=True), rounded(master, fp8)
        ctx.save_for_backward(x, matrices)
        ctx.rest = counts, fp8
        return RoundedMatmul.each(x, matrices.mT, counts)

    @staticmethod
    def backward(ctx, dy):
        (x, matrices), (counts, fp8) = ctx.saved_tensors, ctx.rest
        dy = rounded(dy, fp8, by_row=True)
        operands = ((rounded(rows, fp8) if fp8 else rows).split(counts) for rows in (dy, x))
        gradient = torch.stack([left.T @ right for left, right in zip(*operands, strict=True)])
        return RoundedMatmul.each(dy, matrices, counts), gradient, None, None

    @staticmethod
    def each(x, matrices, counts):
        products = [matmul(rows, w) for rows, w in zip(x.split(counts), matrices, strict=True) if len(rows)]
        return torch.cat(products).bfloat16().float()


class SimulatedOps(Ops):
    def __init__(self, precision):
        super().__init__(precision, ", with the kernels' rounding")
        self.fp8 = precision == "fp8"

    def _linear(self, x, weight):
        return RoundedMatmul.apply(x, weight.master[None], [len(x)], self.fp8).bfloat16()

    def add_feed_forward(self, x, normed, up, down):
        return x + self.swiglu_layer(normed, 1, up.master[None], down.master[None], [len(x)]).bfloat16()

    def add_experts(self, x, normed, experts, gates, up, down):
        choices = experts.flatten().argsort(stable=True)
        tokens, counts = choices // experts.shape[1], experts.flatten().bincount(minlength=len(up.master))
        rows, gates = normed.float().index_select(0, tokens), gates.flatten()[choices, None]
        rows = self.swiglu_layer(rows, gates, up.master, down.master, counts.tolist())
        return x + rows.new_zeros(x.shape).index_add_(0, tokens, rows).bfloat16()

    def swiglu_layer(self, x, gates, up, down, counts):
        gate, value = RoundedMatmul.apply(x, up, counts, self.fp8).chunk(2, -1)
        return RoundedMatmul.apply(F.silu(gate) * value * gates, down, counts, self.fp8)
