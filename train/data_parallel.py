"""The built-in engine: every rank computes with the whole model, and updates its slice of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..model.config import ModelConfig
from ..model.inputs import Inputs, Warmup
from ..model.network import Transformer
from ..model.ops import choose_ops
from ..model.stats import Totals
from ..model.weight import Weight
from .checkpoints import Checkpoint, Writer
from .engine import Step
from .graph import StepGraph
from .memory import Fit, explained_shortage, fit_to_memory
from .settings import TrainSettings
from .shards import Shard
from .slices import open_slices, snapshot
from .world import World


class ShardedEngine:
    """Trains any module with `Transformer`'s `loss`, `end_step` and `blocks`, and fp32 parameters."""

    flops_per_token: float

    def __init__(
        self, model: Any, fit: Fit, domains: int, settings: TrainSettings, seed: int, world: World
    ) -> None:
        self.model, self.fit = model, fit
        self.domains, self.settings, self.seed, self.world = domains, settings, seed, world
        self.description = f"{world.description}, {model.ops.description}, {fit.description}"
        weights = (module for module in model.modules() if isinstance(module, Weight))
        refreshers = {weight.master: weight.refresh for weight in weights if weight.has_copies}
        self.shards = {
            name: Shard(parameter, world, refreshers.get(parameter))
            for name, parameter in model.named_parameters()
        }
        self.graph = StepGraph(self._step, world.device) if fit.graphed else None

    def step(self, step: Step) -> tuple[Totals, Tensor]:
        with explained_shortage(self.fit):
            return self.graph(step) if self.graph else self._step(step)

    def _step(self, step: Step) -> tuple[Totals, Tensor]:
        totals = self.add_gradients(step)
        self.model.end_step(totals)
        return totals, self._update(step.lr)

    def add_gradients(self, step: Step) -> Totals:
        """Leave the global batch's gradient in the shards."""
        inputs = [tensor.to(self.world.device, non_blocking=True) for tensor in step.inputs]
        rows, length = step.inputs.tokens.shape
        starts, summed = range(0, rows, self.fit.micro_batch), torch.zeros((), device=self.world.device)
        for start in starts:
            part = Inputs(*(tensor[start : start + self.fit.micro_batch] for tensor in inputs))
            warmup = Warmup(self.seed, step.number, step.alpha, (step.first_row + start) * length)
            with self._reducing_early(self.world.distributed and start == starts[-1]):
                loss, totals = self.model.loss(part, step.size, self.domains, warmup if step.noisy else None)
            loss.backward()
            summed = summed + torch.cat([total.flatten() for total in totals])
        for shard in self.shards.values():
            shard.start_reducing()
        for shard in self.shards.values():
            shard.finish_reducing()
        parts = self._over_ranks(summed).split([total.numel() for total in totals])
        return Totals(*(part.view_as(total) for part, total in zip(parts, totals, strict=True)))

    @contextmanager
    def _reducing_early(self, enabled: bool) -> Iterator[None]:
        """Have the coming backward pass start to reduce each block's gradients as it leaves them behind."""

        def reduce_on_leaving(block: nn.Module, prefix: str) -> None:
            def reduce(_: Tensor) -> None:
                for name, shard in self.shards.items():
                    if name.startswith(prefix):
                        shard.start_reducing()

            def watch(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
                arguments[0].register_hook(reduce)

            hooks.enter_context(block.register_forward_pre_hook(watch))

        with ExitStack() as hooks:
            # One block behind, since autograd may add a block's last gradient after its input's is ready.
            for layer, block in enumerate(self.model.blocks[:-1] if enabled else ()):
                reduce_on_leaving(block, f"blocks.{layer + 1}.")
            yield

    def _over_ranks(self, values: Tensor) -> Tensor:
        if self.world.distributed:
            dist.all_reduce(values)
        return values

    def _update(self, lr: float) -> Tensor:
        settings, shards = self.settings, self.shards.values()
        norm = self._over_ranks(nn.utils.get_total_norm([shard.grad for shard in shards]).square()).sqrt()
        for decays in (True, False):
            group = [
                (s.master, s.grad, s.exp_avg, s.exp_avg_sq, s.updates) for s in shards if s.decays == decays
            ]
            masters, grads, exp_avgs, exp_avg_sqs, updates = map(list, zip(*group, strict=True))
            adamw(
                masters, grads, exp_avgs, exp_avg_sqs, [], updates,
                lr=lr, beta1=settings.betas[0], beta2=settings.betas[1], eps=1e-8,
                weight_decay=settings.weight_decay * decays, amsgrad=False, maximize=False, fused=True,
                grad_scale=(norm / settings.clip).clamp(min=1),  # clips without another pass over memory
            )  # fmt: skip
        for shard in shards:
            shard.whole_grad.zero_()
            shard.share()
        return norm

    def _replicated(self) -> dict[str, Tensor]:
        """The routers' state, which is the same on every rank."""
        state = self.model.state_dict()
        return {f"model/{name}": state[name] for name, _ in self.model.named_buffers() if name in state}

    def save(self) -> Writer:
        state = self._replicated() if self.world.leader else {}
        for name, shard in self.shards.items():
            state |= {f"{kind}/{name}": values for kind, values in shard.state().items()}
        return snapshot(state, self.world.rank)

    def load(self, checkpoint: Checkpoint) -> None:
        with open_slices(checkpoint) as slices:
            for name, values in self._replicated().items():
                slices.read(name, values)
            for name, shard in self.shards.items():
                for kind, values in shard.state().items():
                    slices.read(f"{kind}/{name}", values, shard.span.start, shard.size)
                shard.updates.fill_(checkpoint.step)
                shard.share()


class DataParallelEngine(ShardedEngine):
    """Trains our own network, from the seed's initial weights or from `weights`."""

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        domains: int,
        settings: TrainSettings,
        seed: int,
        world: World,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        ops = choose_ops(world.device, settings.precision, settings.kernels, config)
        fit = fit_to_memory(config, vocab_size, ops, settings, world)
        self.flops_per_token = float(config.flops_per_token(vocab_size, settings.seq_len))
        with explained_shortage(fit), world.device:
            model = Transformer(config, vocab_size, ops, fit.recompute)
            if weights is None:
                model.initialize(seed)
            else:
                model.load_state_dict(weights)
                model.refresh()
            super().__init__(model, fit, domains, settings, seed, world)
