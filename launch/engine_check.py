"""Check the Megatron engine against the built-in reference, on the ranks at hand."""

import gc
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from ..common.errors import Stopped, UserError
from ..common.files import remove
from ..model.config import ModelConfig
from ..model.inputs import Inputs, StepSize
from ..train.checkpoints import Checkpoint
from ..train.loop import Job, train
from ..train.megatron.plan import Plan, make_plan
from ..train.megatron.weights import outlines_of, reader
from ..train.settings import EngineSettings
from ..train.slices import open_slices
from ..train.weights import load_model
from ..train.world import World, join_world
from .runs import find_run
from .study import Study
from .training import checked_data, make_job

STEPS = 20
ROWS_A_RANK = 4
# Of the loss, relative. The other figures are noisier, and may differ by five times as much.
TOLERANCES = {"fp32": 1e-3, "bf16": 1e-2, "fp8": 3e-2}
# Of one tensor's gradient. A missing or repeated sum over two ranks makes it about 0.5 or 1.
GRADIENT_TOLERANCES = {"fp32": 0.01, "bf16": 0.15, "fp8": 0.3}


class Agreement(NamedTuple):
    name: str
    difference: float  # the largest, relative to the reference
    allowed: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.allowed


def check_engine(study: Study, model: str | None = None) -> list[Agreement]:
    """Train 20 small steps of the baseline on both engines, resuming twice. Only rank 0 gets the result."""
    if study.engine.name != "megatron":
        raise UserError("this checks the Megatron engine, so add engine=megatron")
    config = study.model_configs[find_run(study, model=model).model]
    with join_world(study.train.device) as world:
        plan = make_plan(config, study.train, study.engine, world)  # refuses what the real run would
        study.out.mkdir(parents=True, exist_ok=True)
        scratch = Path(world.once(lambda: tempfile.mkdtemp(prefix="_check-", dir=study.out)))
        try:
            jobs = []
            for variant in _variants(study, plan, world, scratch):
                run = find_run(variant, model=model)
                data = checked_data(variant, [run], world)
                jobs.append(replace(make_job(variant, data, run, world), label=variant.engine.name))
            firsts = [train(replace(job, until=1), world) for job in jobs]
            name, difference = world.once(lambda: _worst_gradient(firsts, config, data.corpus.vocab_size))
            for job, until in product(jobs, (STEPS // 2, STEPS)):
                train(replace(job, until=until), world)
            gradient = Agreement(f"first gradient of {name}", difference, GRADIENT_TOLERANCES[plan.precision])
            return [gradient, *_compare(jobs, TOLERANCES[plan.precision], world)] if world.leader else []
        except Stopped as stop:
            raise Stopped(
                "the check was stopped, and nothing of it is kept", stop.signal, saved=False
            ) from None
        finally:
            if world.leader:
                remove(scratch)


def _variants(study: Study, plan: Plan, world: World, scratch: Path) -> Iterator[Study]:
    """The study cut short, on the reference and then on Megatron."""
    rows = ROWS_A_RANK * world.size
    short = {
        "tokens": STEPS * rows * study.train.seq_len,
        "batch_size": rows,
        "micro_batch": min(plan.fit.micro_batch, 2),  # with one row, mixing rows up would not show
        "warmup_steps": 5,
        "routing_warmup_steps": 5,
        "checkpoint_every": STEPS,
        "keep_checkpoints": 1,
    }
    plain = {"kernels": "reference", "precision": "fp32" if plan.precision == "fp32" else "bf16"}
    plain_fit = {"micro_batch": 1, "recompute": None}
    shared = {"data": study.data_folder, "branch_at": None, "simulate_tokens": None}
    for engine, changes in (EngineSettings(), short | plain | plain_fit), (study.engine, short):
        own = {
            "engine": engine,
            "train": study.train.model_copy(update=changes),
            "out": scratch / engine.name,
        }
        yield study.model_copy(update=shared | own)


def _worst_gradient(firsts: list[Checkpoint], config: ModelConfig, vocab_size: int) -> tuple[str, float]:
    """After one step, AdamW's first moment is the clipped gradient, scaled.

    AdamW hides a tensor's scale from the losses, and the larger tensors hide it from the norm. Only the
    difference along the reference counts: rounding reroutes some tokens, and that points anywhere.
    """
    differences = {}
    with open_slices(firsts[0]) as reference, open_slices(firsts[1]) as megatron:
        read = reader(megatron, config, vocab_size)
        for name, outline in outlines_of(config, vocab_size).items():
            if (moment := f"exp_avg/{name}") in reference.parts:
                expected, found = (torch.empty_like(outline, device="cpu") for _ in range(2))
                reference.read(moment, expected)
                read(moment, found)
                along = ((found - expected) * expected).sum() / expected.square().sum().clamp(min=1e-30)
                differences[name] = along.abs().item()
    return max(differences.items(), key=lambda each: each[1])


def _compare(jobs: list[Job], tolerance: float, world: World) -> list[Agreement]:
    reference, megatron = (_figures(job, world) for job in jobs)
    agreements = []
    for name, expected in reference.items():
        differences = (torch.tensor(megatron[name]) - torch.tensor(expected)).abs()
        worst = (differences / torch.tensor(expected).abs().clamp(min=1e-12)).max().item()
        allowed = 0 if name == "samples" else tolerance if name.startswith("loss") else 5 * tolerance
        agreements.append(Agreement(name, worst, allowed))
    return agreements


def _figures(job: Job, world: World) -> dict[str, list[float]]:
    folder = job.record.folder
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    ledger = json.loads((folder / "ledger.json").read_text())
    gc.collect()  # the engine
    model = load_model(folder, device=world.device.type)
    inputs = Inputs(*(tensor.to(world.device) for tensor in job.feed.rows(0, 1)[0]))
    tokens = inputs.tokens.numel()
    with torch.no_grad():
        loss, _ = model.loss(inputs, StepSize(tokens, tokens, 1), len(job.feed.domains))
    return {
        "loss, every step": [line["loss"] for line in lines],
        "balance loss, every step": [line["balance_loss"] for line in lines],
        "gradient norm, first step": [lines[0]["grad_norm"]],
        "loss of the weights read back": [loss.item()],
        "samples": [domain["tokens"] / job.settings.seq_len for domain in ledger["domains"].values()],
    }
