"""Megatron-Core's model, schedules and distributed optimizer, behind the engine interface."""

import gc
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor, nn

from ...model.config import ModelConfig
from ...model.inputs import NOT_SCORED, Inputs
from ...model.ops import Ops
from ...model.router import Router
from ...model.stats import Totals
from ..checkpoints import Checkpoint, Writer
from ..engine import Step
from ..memory import explained_shortage
from ..settings import TrainSettings
from ..slices import open_slices, snapshot
from ..world import World
from .network import Network, packed
from .plan import Plan
from .router import Passes, WarmupRouter
from .state import ShardedState
from .weights import block_name, initial, stored


@lru_cache(1)  # a study's runs share the groups, each of which holds GPU memory
def _make_groups(_: dist.ProcessGroup, expert: int, tensor: int, pipeline: int) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, expert_model_parallel_size=expert)


def _finish_gradients(models: list[nn.Module], _: Tensor, **options: Any) -> None:
    finalize_model_grads(models, None, **options)  # the losses are already divided by the step's size


class _Replica(DistributedDataParallel):
    """Autograd holds Megatron's hooks out of the collector's sight, which would keep every run's model."""

    def __init__(self, network: Network) -> None:
        self.hooks: list[Callable] = []
        sharing = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=True
        )
        super().__init__(network.config, sharing, network)
        network.config.no_sync_func = self.no_sync  # only the last backward pass reduces
        network.config.finalize_model_grads_func = _finish_gradients

    def _make_backward_post_hook(self, param: nn.Parameter) -> Callable:
        self.hooks.append(super()._make_backward_post_hook(param))
        return weakref.proxy(self.hooks[-1])


class MegatronEngine:
    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        domains: int,
        settings: TrainSettings,
        seed: int,
        world: World,
        plan: Plan,
    ) -> None:
        self.config, self.vocab_size, self.domains = config, vocab_size, domains
        self.settings, self.seed, self.world, self.plan = settings, seed, world, plan
        self.description = f"{world.description}, {plan.description}"
        self.flops_per_token = float(config.flops_per_token(vocab_size, settings.seq_len))
        gc.collect()  # the previous run's engine
        torch.cuda.empty_cache()  # NCCL and cuDNN allocate outside torch's cache
        if not dist.is_initialized():
            dist.init_process_group(world.backend, store=dist.HashStore(), rank=0, world_size=1)
        _make_groups(dist.group.WORLD, plan.expert, plan.tensor, plan.pipeline)
        model_parallel_cuda_manual_seed(seed)

        with world.device:  # every rank follows the state of every layer's router
            self.routers = [Router(config, Ops()) for _ in range(config.layers if config.experts else 0)]
        with explained_shortage(plan.fit):
            # Megatron makes the routers' weights on the host.
            network = Network(config, vocab_size, settings.seq_len, plan).to(world.device)
            self.model = _Replica(network)
            adam = OptimizerConfig(
                lr=settings.lr,
                adam_beta1=settings.betas[0],
                adam_beta2=settings.betas[1],
                adam_eps=1e-8,
                weight_decay=settings.weight_decay,
                clip_grad=settings.clip,
                bf16=network.config.bf16,
                params_dtype=network.config.params_dtype,
                use_distributed_optimizer=True,
            )
            self.optimizer = get_megatron_optimizer(adam, [self.model])
            self.state = ShardedState(network, self.optimizer)
            self.state.fill(initial(config, vocab_size, seed), 0)

    def step(self, step: Step) -> tuple[Totals, Tensor]:
        inputs = Inputs(*(tensor.to(self.world.device, non_blocking=True) for tensor in step.inputs))
        passes = Passes(step, inputs, self.plan.fit.micro_batch, self.config, self.routers, self.seed)
        for module in self.model.modules():
            if isinstance(module, WarmupRouter):
                module.begin(passes)
        for group in self.optimizer.param_groups:
            group.update(lr=step.lr, weight_decay=self.settings.weight_decay * group["wd_mult"])
        rows, length = passes.rows, self.settings.seq_len
        shape = (1, rows * length) if self.config.document_mask else (rows, length)

        def forward(starts: Iterator[int], model: nn.Module) -> tuple[Tensor, Callable]:
            part = slice(start := next(starts), start + rows)
            targets = inputs.targets[part]
            edges = (
                packed(step.inputs.documents[part], self.world.device) if self.config.document_mask else None
            )

            def score(losses: Tensor) -> tuple[Tensor, int, dict]:
                losses = losses.view_as(targets) * (targets != NOT_SCORED)
                passes.losses[part] = losses.detach()
                return losses.sum() / step.size.targets, 0, {}

            tokens = inputs.tokens[part].view(shape)
            return model(tokens, None, None, labels=targets.view(shape), packed_seq_params=edges), score

        with explained_shortage(self.plan.fit):
            self.model.zero_grad_buffer()
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(passes.starts),
                model=self.model,
                num_microbatches=len(passes.starts),
                micro_batch_size=shape[0],
                seq_length=shape[1],
            )
            _, norm, _ = self.optimizer.step()
        totals = self._over_ranks(passes.totals(self.domains))
        for layer, router in enumerate(self.routers):
            router.end_step(totals.counts[layer].sum(0), totals.moments[layer] / totals.tokens)
        return totals, torch.tensor(norm, device=self.world.device)

    def _over_ranks(self, own: Totals) -> Totals:
        """A replica's tensor ranks all have the same sums, and each of its stages has counted the rows."""
        summed = torch.cat([total.flatten() for total in own])
        dist.all_reduce(summed)
        parts = (summed / self.plan.tensor).split([total.numel() for total in own])
        totals = Totals(*(part.view_as(total) for part, total in zip(parts, own, strict=True)))
        stages = self.plan.pipeline
        return totals._replace(targets=totals.targets / stages, tokens=totals.tokens / stages)

    def _router_state(self) -> dict[str, Tensor]:
        return {
            f"model/blocks.{layer}.router.{name}": values
            for layer, router in enumerate(self.routers)
            for name, values in router.named_buffers()
        }

    def save(self) -> Writer:
        blocks = self.state.blocks()
        if self.world.leader:
            blocks |= {
                block_name(name, [0], state.shape): state for name, state in self._router_state().items()
            }
        return snapshot(blocks, self.world.rank)

    def load(self, checkpoint: Checkpoint) -> None:
        with open_slices(checkpoint) as slices:
            source = stored(slices, self.config, self.vocab_size)
            self.state.fill(source, checkpoint.step)
            for name, state in self._router_state().items():
                source(name, [0], state)
