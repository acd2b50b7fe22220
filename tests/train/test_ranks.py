import json
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
from moemix.common.errors import UserError
from moemix.common.files import locked
from moemix.model.ops import Ops
from moemix.train import data_parallel
from moemix.train.data_parallel import DataParallelEngine
from moemix.train.shards import Shard
from moemix.train.weights import load_model
from moemix.train.world import join_world

FOLLOWED = ("loss", "balance_loss", "z_loss", "grad_norm", "router/entropy", "router/imbalance")


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def assert_alike(run, expected):
    assert run.metrics("step") == expected.metrics("step")
    for name in FOLLOWED:
        assert run.metrics(name) == pytest.approx(expected.metrics(name), rel=1e-4), name
    assert (run.folder / "ledger.json").read_text() == (expected.folder / "ledger.json").read_text()
    ours, theirs = (load_model(each.folder, device="cpu").state_dict() for each in (run, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 8), (2, 3), (3, 2), (4, 1)])
def test_any_number_of_ranks_trains_as_one_process_does(run_of, on_ranks, ranks, micro_batch):
    expected = run_of("out=alone", "train.clip=0.2").train()
    assert min(expected.metrics("grad_norm")) > 0.2  # so that the norm of the shards matters
    run = run_of(f"train.micro_batch={micro_batch}", "train.clip=0.2")
    assert on_ranks(ranks, run.train) == [0] * ranks
    assert_alike(run, expected)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3)])
def test_a_signal_to_one_rank_saves_all_and_another_number_goes_on(
    run_of, on_ranks, monkeypatch, capfd, before, after
):
    expected, run, take = run_of("out=alone").train(), run_of(), DataParallelEngine.step

    def step(engine, now):
        if now.number == 2 and engine.world.rank == before - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(engine, now)

    monkeypatch.setattr(DataParallelEngine, "step", step)
    assert on_ranks(before, run.train) == [143] * before
    assert capfd.readouterr().err.count("stopped and saved") == 1
    manifest = json.loads((run.folder / "checkpoints/step-00000003/checkpoint.json").read_text())
    assert len(manifest["files"]) == before
    assert on_ranks(after, run.train) == [0] * after
    assert_alike(run, expected)


def test_one_ranks_failed_write_stops_all_and_keeps_the_last_checkpoint(run_of, on_ranks, monkeypatch):
    run, save = run_of("train.keep_checkpoints=1"), DataParallelEngine.save
    run_of("out=alone").train()

    def no_space(_):
        raise OSError("No space left on device")

    def failing_save(engine):
        return no_space if engine.world.rank == 1 and engine.shards["norm"].updates > 4 else save(engine)

    monkeypatch.setattr(DataParallelEngine, "save", failing_save)
    assert on_ranks(2, run.train) == [2, 2]
    assert run.checkpoints() == ["step-00000004"]


@pytest.mark.parametrize("rank", [0, 1])
def test_one_ranks_unreadable_data_saves_and_stops_all(run_of, on_ranks, unreadable, capfd, rank):
    expected, run = run_of("out=alone").train(), run_of()
    with unreadable(8 * 2 + 4 * rank):
        assert on_ranks(2, run.train) == [2, 2]
    assert capfd.readouterr().err.count("a damaged shard") == 1
    assert run.checkpoints() == ["step-00000002"]
    assert_alike(run.train(), expected)


def test_a_rank_that_fails_alone_says_why_and_waits_for_no_other(on_ranks, monkeypatch, capfd):
    def work():
        with join_world("cpu") as world:
            if world.rank == 1:
                raise UserError("out of memory")
            world.once(list)

    # As NCCL's does, while other ranks are in a collective.
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: time.sleep(999))
    assert on_ranks(2, work)[1] == 2
    assert "moemix: out of memory" in capfd.readouterr().err


@pytest.mark.parametrize("late", [0, 1])
def test_an_error_of_all_ranks_is_printed_once_whichever_has_it_last(on_ranks, capfd, late):
    def work():
        with join_world("cpu") as world:
            world.once(list)
            time.sleep(0.5 * (world.rank == late))
            raise UserError("no space left")

    assert on_ranks(2, work) == [2, 2]
    assert capfd.readouterr().err.count("no space left") == 1


def test_ranks_can_join_again_for_another_run(on_ranks, monkeypatch):
    def work():
        for _ in range(2):
            time.sleep(0.3 * int(os.environ["RANK"]))
            with join_world("cpu") as world:
                assert world.each(lambda: world.rank) == [0, 1]

    assert on_ranks(2, work) == [0, 0]


class _ThroughCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, _, weight):
        ctx.weight = weight
        return weight.low.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.gradient().add_(gradient)
        return None, None


class CopyingOps(Ops):
    """Treats weights as the kernels do: computes with copies, and adds gradients behind autograd's back."""

    def allocate_copies(self, weight):
        return {"low": torch.empty_like(weight.master.data)} if weight.role == "matmul" else {}

    def fill_copies(self, weight):
        weight.low.copy_(weight.master)

    def matrix(self, weight):
        return _ThroughCopy.apply(weight.master, weight) if weight.has_copies else weight.master


def test_with_compute_copies_masters_are_sharded_and_reduced_during_the_backward_pass(
    run_of, on_ranks, monkeypatch
):
    settings = "model.layers=3", "train.micro_batch=2", "train.recompute=true"
    expected, run = run_of("out=alone", *settings).train(), run_of(*settings)
    take, reduce, early = DataParallelEngine.step, Shard.start_reducing, set()

    def start_reducing(shard):
        if torch._C._current_graph_task_id() >= 0:
            early.add(shard)
        reduce(shard)

    def step(engine, now):
        result = take(engine, now)
        experts = engine.shards["blocks.2.up.master"]
        assert experts.whole.untyped_storage().nbytes() == 0
        assert len(experts.master) == len(experts.exp_avg) == len(experts.whole_grad) / 2
        assert experts in early
        return result

    monkeypatch.setattr(data_parallel, "choose_ops", lambda *_: CopyingOps())
    monkeypatch.setattr(Shard, "start_reducing", start_reducing)
    monkeypatch.setattr(DataParallelEngine, "step", step)
    assert on_ranks(2, run.train) == [0, 0]
    assert_alike(run, expected)


def test_a_rank_saves_and_stops_when_its_launcher_is_killed(run_of, on_ranks, monkeypatch):
    run, take = run_of(), DataParallelEngine.step

    def step(engine, now):
        if now.number == 2:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1.5)
        return take(engine, now)

    monkeypatch.setattr(DataParallelEngine, "step", step)
    launcher = multiprocessing.get_context("fork").Process(target=on_ranks, args=(1, run.train))
    launcher.start()
    launcher.join()
    with locked(run.folder, wait=True):
        assert (launcher.exitcode, run.checkpoints()) == (-signal.SIGKILL, ["step-00000003"])
