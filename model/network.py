"""The network: a decoder in the Qwen3(-MoE) layout, written once over the operations of ops.py."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .config import ModelConfig
from .inputs import NOT_SCORED, PADDING, Inputs, StepSize, Warmup
from .losses import language_loss
from .noise import keyed_normal, seed_key, subkey
from .ops import Attend, Heads, Ops
from .router import Noise, Route, Router, warmup_noise
from .stats import Totals, tally
from .weight import Weight


def initialize_tensor(tensor: Tensor, name: str, seed: int, std: float, rows: Tensor | None = None) -> None:
    """Each weight depends on the seed, its matrix's name and its place there, and on nothing else.

    If `tensor` holds only some of the rows, `rows` numbers them, counting on through the experts.
    """
    if tensor.ndim == 1:
        tensor.fill_(1)
        return
    key = subkey(seed_key(seed, tensor.device), zlib.crc32(name.encode()))
    matrix = tensor.flatten(0, -2)
    chunk = (2**17 if tensor.is_cpu else 2**24) // matrix.shape[1]
    places = torch.arange(len(matrix), device=tensor.device) if rows is None else rows.to(tensor.device)
    for part, at in zip(matrix.split(chunk), places.split(chunk), strict=True):
        torch.mul(keyed_normal(key, at, part.shape[1]), std, out=part)


class Context(NamedTuple):
    """What all layers share in one pass."""

    heads: Heads
    attend: Attend
    real: Tensor | None  # [B, S], false on padding; given in training only


class Block(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops, layer: int, recompute: bool) -> None:
        super().__init__()
        self.config, self.ops, self.layer, self.recompute = config, ops, layer, recompute
        self.attention_norm = nn.Parameter(torch.ones(config.hidden))
        self.qkv = Weight(ops, config.qkv_width, config.hidden)
        self.q_norm = nn.Parameter(torch.ones(config.head_size))
        self.k_norm = nn.Parameter(torch.ones(config.head_size))
        self.out = Weight(ops, config.hidden, config.heads * config.head_size)
        self.feed_forward_norm = nn.Parameter(torch.ones(config.hidden))
        self.router = Router(config, ops) if config.experts else None
        experts, width = (
            ([config.experts], config.expert_width) if config.experts else ([], config.active_width)
        )
        self.up = Weight(ops, *experts, 2 * width, config.hidden)  # SwiGLU's gate, then its value
        self.down = Weight(ops, *experts, config.hidden, width)

    def forward(self, x: Tensor, context: Context, noise: Noise | None) -> tuple[Tensor, Route | None]:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, x, context, noise, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, context, noise)

    def _run(self, x: Tensor, context: Context, noise: Noise | None) -> tuple[Tensor, Route | None]:
        ops, heads = self.ops, context.heads
        x, *qkv = ops.enter_attention(x, self.attention_norm, self.qkv, self.q_norm, self.k_norm, heads)
        attended = context.attend(self.layer, *(part.transpose(1, 2) for part in qkv))
        attended = attended.transpose(1, 2).reshape(len(x), -1)
        x, normed = ops.leave_attention(x, attended, self.out, self.feed_forward_norm)
        if self.router is None:
            return ops.add_feed_forward(x, normed, self.up, self.down), None
        normed, route = self.router(normed, context.real, noise)
        return ops.add_experts(x, normed, route.experts, route.gates, self.up, self.down), route


class Transformer(nn.Module):
    """Build it under `torch.device(...)`, then `initialize` it, or load weights and `refresh`."""

    def __init__(self, config: ModelConfig, vocab_size: int, ops: Ops, recompute: bool = False) -> None:
        super().__init__()
        self.config, self.vocab_size, self.ops = config, vocab_size, ops
        self.embedding = Weight(ops, vocab_size, config.hidden, role="embedding")
        self.blocks = nn.ModuleList(Block(config, ops, layer, recompute) for layer in range(config.layers))
        self.norm = nn.Parameter(torch.ones(config.hidden))
        self.head = Weight(ops, vocab_size, config.hidden, role="head")

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        for name, parameter in self.named_parameters():
            initialize_tensor(parameter, name, seed, self.config.init_std)
        for router in self.routers():
            router.reset()
        self.refresh()

    def refresh(self) -> None:
        """Remake the low-precision copies after the weights have changed."""
        for module in self.modules():
            if isinstance(module, Weight):
                module.refresh()

    def routers(self) -> list[Router]:
        return [module for module in self.modules() if isinstance(module, Router)]

    def loss(
        self, inputs: Inputs, size: StepSize, domains: int, warmup: Warmup | None = None
    ) -> tuple[Tensor, Totals]:
        """This micro-batch's part of the step's loss. Gradients add over micro-batches and ranks."""
        config, real = self.config, inputs.documents != PADDING
        inputs = inputs._replace(targets=inputs.targets.masked_fill(~real, NOT_SCORED))
        attend = self.ops.attention(inputs.documents if config.document_mask else None)
        noises = warmup_noise(warmup, config, inputs.tokens, self.ops) if warmup and config.experts else None
        x, routes = self._run(inputs.tokens, None, attend, real, noises)
        language, token_losses = language_loss(self.ops, x, self.head, inputs.targets.flatten())

        layers = [route.losses for route in routes if route.losses is not None]
        balance, z = torch.stack(layers).sum(0) if layers else language.new_zeros(2)
        balanced = size.tokens if config.balance_scope == "global" else size.sequences
        auxiliary = torch.stack([config.balance_loss * balance / balanced, config.z_loss * z / size.tokens])
        totals = tally(inputs, domains, token_losses, auxiliary, routes)
        return language / size.targets + auxiliary.sum(), totals

    @torch.no_grad()
    def end_step(self, totals: Totals) -> None:
        """Update the routers' state from the whole global batch, after the last backward pass."""
        layers = zip(self.routers(), totals.counts.sum(1), totals.moments / totals.tokens, strict=True)
        for router, counts, moments in layers:
            router.end_step(counts, moments)

    def hidden(
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        attend: Attend | None = None,
    ) -> tuple[Tensor, list[Route]]:
        """[B, S, D] after the last norm, and each layer's route. There is no noise, and no state changes.

        Attention is causal, and stays inside `documents` where given, unless `attend` replaces it.
        """
        x, routes = self._run(tokens, positions, attend or self.ops.attention(documents), None, None)
        return x.unflatten(0, tokens.shape), routes

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., V] in fp32."""
        x, matrix = hidden.reshape(-1, hidden.shape[-1]), self.ops.matrix(self.head)
        rows = len(x)
        if x.is_cpu and rows < 256:  # oneDNN keeps a kernel for each shape, which pins freed logits' memory
            x = F.pad(x, (0, 0, 0, 2 ** (rows - 1).bit_length() - rows))
        logits = self.ops.product(x, matrix.T)[:rows, : self.vocab_size]
        return logits.view(*hidden.shape[:-1], self.vocab_size)

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        attend: Attend,
        real: Tensor | None,
        noises: Sequence[Noise] | None,
    ) -> tuple[Tensor, list[Route]]:
        if positions is None:  # rotation is relative, so a document need not start at 0
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        half = self.config.head_size // 2
        speeds = self.config.rope_theta ** -(torch.arange(half, device=tokens.device) / half)
        angles = positions.reshape(-1, tokens.shape[1], 1, 1) * speeds
        heads = Heads(self.config.heads, self.config.kv_heads, angles.cos(), angles.sin())
        context = Context(heads, attend, real)

        x, routes = F.embedding(tokens.flatten(), self.embedding.master).to(self.ops.dtype), []
        for layer, block in enumerate(self.blocks):
            x, route = block(x, context, noises[layer] if noises else None)
            routes += [route] if route else []
        return self.ops.norm(x, self.norm), routes
