"""The training loop."""

import signal
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..common.errors import Stopped, UserError, describe
from ..common.files import digest, locked
from ..common.progress import note, progress
from ..model.inputs import StepSize
from ..model.ops import resolve_precision
from .checkpoints import Checkpoint, Checkpoints
from .engine import Engine, Step
from .feed import Feed, count_rows, raise_if_unread, read_ahead
from .logs import Logs
from .monitor import Diverged, Monitor, peak_flops
from .record import Record, read_record, refuse_other_precision
from .settings import TrainSettings
from .signals import caught_signals
from .world import World


@dataclass(frozen=True)
class Job:
    label: str
    record: Record
    settings: TrainSettings
    feed: Feed
    make_engine: Callable[[], Engine]
    until: int  # the last step
    write_ledger: Callable[[dict[str, int]], None]  # given the samples consumed, by pool
    before_steps: Callable[[int], None]  # given the steps that stand; drops what rested on later ones
    trunk: Callable[[], Checkpoint] | None = None  # makes the checkpoint to begin from
    compared: Iterable[Path] = ()  # the folders of runs that must have the same precision
    replicas: World | None = None  # this rank's place among the model's copies, if each spans several ranks
    unit: Literal["tokens", "samples"] = "tokens"  # of progress; a sample may be shorter than a row


def train(job: Job, world: World, wait: bool = False, retry: bool = True) -> Checkpoint:
    """Train from the last whole checkpoint up to `job.until`, and return the one there.

    If another process holds the run, refuse, or with `wait`, go on when it has done.
    Without `retry`, a run that has diverged is not tried again.
    """
    if job.settings.batch_size < (job.replicas or world).size:
        raise UserError(f"train.batch_size is {job.settings.batch_size}, too few for {world.size} ranks")
    record = job.record
    checkpoints = Checkpoints(record.folder, world)
    with ExitStack() as held:
        world.once(lambda: held.enter_context(locked(record.folder, wait)))
        world.once(record.refuse_if_stale)
        if not retry and world.once(record.state) == "failed":
            raise Diverged(world.once(lambda: read_record(record.folder)["error"]))
        try:
            start = checkpoints.newest() or (job.trunk() if job.trunk else None)
            if not start or start.step < job.until:
                start = _run_steps(job, world, checkpoints, start)
        except Diverged as divergence:
            reason = str(divergence)
            world.once(lambda: record.mark("failed", error=reason))
            raise
        except OSError as error:  # a failed write names no file
            raise UserError(f"{record.folder}: {describe(error)}. Its checkpoints are kept") from error
        world.once(lambda: job.write_ledger(start.samples))
        world.once(lambda: record.mark("finished", weights=digest(start.files)))
        return start


def _run_steps(job: Job, world: World, checkpoints: Checkpoints, start: Checkpoint | None) -> Checkpoint:
    settings, folder, replicas = job.settings, job.record.folder, job.replicas or world
    precision = resolve_precision(world.device, settings.precision)
    world.once(lambda: refuse_other_precision([folder, *job.compared], precision))
    engine = job.make_engine()
    if start:
        engine.load(start)
    done = start.step if start else 0
    samples = Counter(start.samples if start else {})
    steps = range(done + 1, job.until + 1)
    world.once(lambda: job.before_steps(done))
    if world.once(job.record.state) == "finished":
        note(f"{job.label}: has lost its last checkpoint, so it is trained again, and its scores are dropped")
    world.once(lambda: job.record.mark("unfinished", engine.description, precision=precision))
    note(f"{job.label}: steps {steps[0]} to {steps[-1]}; {engine.description}")

    with ExitStack() as stack:
        logs = None
        if world.leader:
            logs = stack.enter_context(closing(Logs(folder, done, start.run_folder if start else folder)))
        each = settings.step_tokens if job.unit == "tokens" else settings.batch_size
        advance = stack.enter_context(progress(job.label, job.unit, job.until * each, done * each))
        peak = peak_flops(world.device) * world.size / engine.flops_per_token
        monitor = Monitor(
            job.label, settings, job.feed.domains, logs, partial(advance, each), peak, world.device
        )
        signals = stack.enter_context(caught_signals())
        stack.callback(checkpoints.wait)

        def save(number: int) -> None:
            monitor.catch_up()  # only a step known to be finite is saved
            consumed = dict(sorted(samples.items()))
            if logs:
                logs.sync()
                job.write_ledger(consumed)
            checkpoints.save(number, consumed, engine.save, settings.keep_checkpoints)

        readings = read_ahead(job.feed, steps, settings.batch_size, replicas)
        for number, reading in zip(steps, readings, strict=True):
            own = count_rows(reading, len(job.feed.pools))
            signalled, unsaved, unread, *counts = world.sum(
                np.array([len(signals), checkpoints.has_failed(), bool(reading.exception()), *own])
            ).tolist()
            if unsaved:
                checkpoints.wait()  # raises the cause
            if unread:
                if number - 1 > done and not settings.saves_at(number - 1):
                    save(number - 1)
                world.each(partial(raise_if_unread, reading))
            # All ranks of a replica have read the same rows.
            targets, real_tokens, *taken = (count * replicas.size // world.size for count in counts)
            samples += Counter(dict(zip(job.feed.pools, taken, strict=True)))
            size = StepSize(targets, real_tokens, settings.batch_size)
            inputs, first_row = reading.result()[0], replicas.share(settings.batch_size).start
            step = Step(number, inputs, first_row, size, settings.lr_at(number), settings.alpha_at(number))
            monitor.add(step, *engine.step(step))

            if signalled or number == job.until or settings.saves_at(number):
                save(number)
            if signalled:
                break
        saved = checkpoints.wait()
        assert saved
        if world.sum(np.array([len(signals)])).item():  # also one that came during the last step or its save
            raise Stopped(
                f"{job.label}: stopped and saved at step {saved.step}", (*signals, signal.SIGTERM)[0]
            )
        return saved
