"""The operations that the network is made of, in plain PyTorch: the reference, which runs anywhere.

kernels/ops.py overrides them with Triton. Shapes: B sequences of S tokens, T = B·S, D hidden,
H heads and G key-value heads of size d, E experts of width F, K choices a token, V vocabulary.
"""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import UserError
from .config import NORM_EPS, ModelConfig
from .inputs import NOT_SCORED
from .memory import head_rows
from .weight import Weight

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q [B,H,S,d], k, v [B,G,S,d] -> [B,H,S,d]
Function = TypeVar("Function", bound=Callable)
MAPPED_FLOATS = 2**23  # glibc reuses no block of 32 MiB or more, so each page of one is faulted in again


class Heads(NamedTuple):
    """How a pass's projections divide into heads, and the angles by which q and k are rotated."""

    queries: int  # H
    keys: int  # G
    cos: Tensor  # [B or 1, S, 1, d / 2]
    sin: Tensor

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views of [T, (H + 2G)·d] as q, k and v."""
        counts, (_, length, _, half) = [self.queries, self.keys, self.keys], self.cos.shape
        return qkv.view(-1, length, sum(counts), 2 * half).split(counts, 2)


class Ops:
    kernels = "reference"

    def __init__(self, precision: str = "fp32", note: str = "") -> None:
        self.precision = precision
        self.dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.description = f"plain PyTorch in {precision}{note}"

    def allocate_copies(self, weight: Weight) -> dict[str, Tensor]:
        return {}

    def fill_copies(self, weight: Weight) -> None:
        """The reference has no copies: it reads the masters."""

    def matrix(self, weight: Weight) -> Tensor:
        return weight.master.to(self.dtype)

    def fused(self, function: Function) -> Function:
        """A function of many small tensor operations, in the form that runs fastest."""
        return function

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return _rms_norm(x, gain).to(x.dtype)

    def _linear(self, x: Tensor, weight: Weight) -> Tensor:
        return x @ self.matrix(weight).T

    def enter_attention(
        self, x: Tensor, gain: Tensor, weight: Weight, q_gain: Tensor, k_gain: Tensor, heads: Heads
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The x [T, D] to go on with, and from its norm q, k and v [B, S, H or G, d]."""

        def norm_rotate(x: Tensor, gain: Tensor) -> Tensor:
            (low, high), cos, sin = _rms_norm(x, gain).chunk(2, -1), heads.cos, heads.sin
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

        q, k, v = heads.split(self._linear(self.norm(x, gain), weight))
        return x, norm_rotate(q, q_gain), norm_rotate(k, k_gain), v

    def leave_attention(
        self, x: Tensor, attended: Tensor, weight: Weight, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        """x plus the projection of `attended` [T, H·d], and that sum's norm."""
        x = x + self._linear(attended, weight)
        return x, self.norm(x, gain)

    def attention(self, documents: Tensor | None) -> Attend:
        """Causal attention for all layers of one micro-batch, kept inside each document if given."""
        bias = None
        if documents is not None:
            visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril_()
            bias = torch.full_like(visible, -torch.inf, dtype=self.dtype).masked_fill_(visible, 0)

        def attend(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Given fewer key heads, and a mask or fp32, CUDA would store all S × S scores.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None)

        return attend

    def router_logits(self, x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
        """[T, E] in fp32 whatever the precision, and the x that the experts must read."""
        return x.float() @ weight.master.T, x

    def add_feed_forward(self, x: Tensor, normed: Tensor, up: Weight, down: Weight) -> Tensor:
        return x + self._linear(_swiglu(self._linear(normed, up)), down)

    def add_experts(
        self, x: Tensor, normed: Tensor, experts: Tensor, gates: Tensor, up: Weight, down: Weight
    ) -> Tensor:
        """x plus each token's experts [T, K], weighted by its gates [T, K]. No token is dropped."""
        expert_of_row, choice_of_row = experts.flatten().sort(stable=True)
        token_of_row = choice_of_row // experts.shape[1]
        every = torch.arange(len(up.master), device=x.device)
        ends = torch.searchsorted(expert_of_row, every, right=True, out_int32=True)
        inner = _swiglu(F.grouped_mm(normed.index_select(0, token_of_row), self.matrix(up).mT, offs=ends))
        inner = (inner * gates.flatten().index_select(0, choice_of_row)[:, None]).to(x.dtype)
        rows = F.grouped_mm(inner, self.matrix(down).mT, offs=ends)
        return x + torch.zeros_like(x).index_add_(0, token_of_row, rows)

    def head_rows(self, head: Tensor) -> int:
        """How many tokens' logits exist at once. On the CPU they should stay in the cache."""
        vocab, hidden = head.shape
        if not head.is_cpu:
            return head_rows(vocab)
        if max(128, hidden) * vocab < MAPPED_FLOATS <= 256 * vocab:  # each chunk makes a [V, D] gradient too
            return 128
        return max(256, 2**20 // vocab)

    def cross_entropy(self, logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
        """Each row's loss and its gradient, both zero where not scored. May overwrite the logits."""
        scored, at = (targets != NOT_SCORED)[:, None], targets.clamp(min=0)[:, None]
        scores = logits.float()
        top, picked = scores.amax(1, keepdim=True), scores.gather(1, at)
        odds = scores.sub_(top).mul_(math.log2(math.e)).exp2_()  # on the CPU, four times as fast as exp
        total = odds.sum(1, keepdim=True)
        gradient = odds.scatter_add_(1, at, -total).mul_(scored / total)
        return ((total.log() + (top - picked)) * scored)[:, 0], gradient.to(logits.dtype)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b in fp32."""
        return a.float() @ b.float() if torch.is_grad_enabled() else matmul(a.float(), b.float())

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """total += a @ b, where total is fp32."""
        total += matmul(a.float(), b.float())


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, without a gradient. On AMD processors oneDNN is twice as fast as MKL, which `@` calls."""
    if not (a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return a @ b
    if not a.is_contiguous():  # oneDNN copies a transposed left operand, so make that the right one
        return matmul(b.T.contiguous(), a.T).T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.float(), gain.shape, gain, NORM_EPS)


def _swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def resolve_precision(device: torch.device, precision: str) -> str:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8 else "fp32"


def choose_ops(device: torch.device | str, precision: str, kernels: str, config: ModelConfig) -> Ops:
    """The fastest operations that the device has. What is asked for by name is met or refused."""
    device = torch.device(device)
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    name, major = (gpu.name, gpu.major) if gpu else (f"the {device.type.upper()}", 0)
    precision = resolve_precision(device, precision)
    if precision == "fp8" and major < 9:
        raise UserError(f"precision: fp8 needs a Hopper or later GPU, such as an H100, not {name}; use auto")
    if precision == "bf16" and gpu and major < 8:
        raise UserError(
            f"precision: bf16 needs an Ampere or later GPU, such as an A100, not {name}; use auto"
        )

    obstacle = None
    if kernels == "reference":
        obstacle = "kernels is set to reference"
    elif major < 8 or torch.version.hip:
        obstacle = f"they need an NVIDIA GPU from Ampere on, such as an A100, not {name}"
    elif precision == "fp32":
        obstacle = "they compute in bf16 or fp8, and precision is fp32"
    elif not find_spec("triton"):
        obstacle = "the triton package is not installed"
    if gpu and not obstacle:
        from .kernels.ops import TritonOps

        ops = TritonOps(precision, major, gpu.multi_processor_count)
        ops.description += ", FlexAttention" if config.document_mask else ", causal attention"
        return ops
    if kernels == "triton" or precision == "fp8":
        asked = "kernels: triton" if kernels == "triton" else "precision: fp8"
        raise UserError(f"{asked} needs the Triton kernels, which cannot be used: {obstacle}")
    return Ops(precision, f" (no Triton kernels: {obstacle})" if gpu else "")
