"""The network's operations on the Triton kernels.

Matmuls read the weights' low-precision copies, and backward passes add into the fp32 gradients
themselves. The router, the head and attention stay out of FP8.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import FlexKernelOptions, flex_attention

from ..ops import Attend, Function, Heads, Ops
from ..weight import Weight
from . import layers
from .attention import document_mask
from .loss import cross_entropy
from .matmul import Gpu
from .plan import make_plan, whole_tiles
from .rows import FP8, cast_weight

ROUTER_PARTS = 3  # bf16 numbers that add up to one in fp32
# Fine-tuning's shapes and a study's models need more graphs than torch's limit of 8. Past the limit a
# function runs uncompiled, and FlexAttention then stores all S × S scores.
GRAPHS = 128
# Left to choose, torch takes its decoding kernel under 128 tokens, which may not compile for grouped heads.
FLEX_OPTIONS: FlexKernelOptions = {"BACKEND": "TRITON"}

_compiled: Any = functools.cache(torch.compile)


class TritonOps(Ops):
    kernels = "triton"

    def __init__(self, precision: str, major: int, processors: int) -> None:
        super().__init__(precision)
        self.gpu, self.fp8 = Gpu(major, processors), precision == "fp8"
        lacks = "" if major >= 9 else " (without TMA or FP8, which need Hopper or later)"
        self.description = f"Triton kernels in {precision}{lacks}"
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, GRAPHS)

    def allocate_copies(self, weight: Weight) -> dict[str, Tensor]:
        master = weight.master
        rows, width = master.shape[:-1].numel(), master.shape[-1]
        if weight.role == "embedding":
            return {}
        if weight.role == "matmul" and self.fp8:
            low, turned = master.new_empty(rows, width, dtype=FP8), master.new_empty(width, rows, dtype=FP8)
            return {"low": low, "turned": turned, "scale": master.new_empty(())}
        rows = {"matmul": rows, "router": ROUTER_PARTS * rows, "head": whole_tiles(rows)}[weight.role]
        return {"low": master.new_zeros(rows, width, dtype=self.dtype)}

    def fill_copies(self, weight: Weight) -> None:
        matrix = weight.master.flatten(0, -2)
        if weight.turned is not None and weight.scale is not None:
            cast_weight(matrix, weight.low, weight.turned, weight.scale)
        elif weight.role == "router":
            for part in weight.low.chunk(ROUTER_PARTS):
                matrix = matrix - part.copy_(matrix)
        else:
            weight.low[: len(matrix)].copy_(matrix)

    def matrix(self, weight: Weight) -> Tensor:
        return weight.low

    def fused(self, function: Function) -> Function:
        # Inference brings a new shape with most calls, and compiling would cost more than it saves.
        return _compiled(function) if torch.is_grad_enabled() else function

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return layers.Norm.apply(x, gain, self)

    def enter_attention(
        self, x: Tensor, gain: Tensor, weight: Weight, q_gain: Tensor, k_gain: Tensor, heads: Heads
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        heads = heads._replace(cos=heads.cos.contiguous(), sin=heads.sin.contiguous())
        return layers.EnterAttention.apply(x, gain, q_gain, k_gain, weight, heads, self)

    def leave_attention(
        self, x: Tensor, attended: Tensor, weight: Weight, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        return layers.LeaveAttention.apply(x, attended, gain, weight, self)

    def attention(self, documents: Tensor | None) -> Attend:
        if documents is None:  # cuDNN's kernel, on Hopper
            return lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if not torch.is_grad_enabled():  # FlexAttention is only fast when compiled
            return super().attention(documents)
        mask, flex = document_mask(documents), self.fused(flex_attention)
        return lambda _, q, k, v: flex(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=FLEX_OPTIONS)

    def router_logits(self, x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
        return layers.RouterLogits.apply(x, weight, self)

    def add_feed_forward(self, x: Tensor, normed: Tensor, up: Weight, down: Weight) -> Tensor:
        return layers.add_feed_forward(x, normed, None, None, up, down, self)

    def add_experts(
        self, x: Tensor, normed: Tensor, experts: Tensor, gates: Tensor, up: Weight, down: Weight
    ) -> Tensor:
        plan = self.fused(make_plan)(experts, len(up.master))
        return layers.add_feed_forward(x, normed, gates.contiguous(), plan, up, down, self)

    def cross_entropy(self, logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
        return cross_entropy(logits, targets, vocab)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b, out_dtype=torch.float32)

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
