import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from moemix.common.errors import Stopped, UserError
from moemix.common.files import locked
from moemix.launch.plan import prepare_study
from moemix.train import checkpoints
from moemix.train.data_parallel import DataParallelEngine
from moemix.train.monitor import Diverged
from moemix.train.record import saved_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.fixture
def unbroken(run_of):
    return run_of("out=unbroken").train().outcome()


@pytest.fixture
def at_step(monkeypatch):
    """Do something once, just before the engine takes a step."""
    actions, take = {}, DataParallelEngine.step

    def step(engine, now):
        actions.pop(now.number, lambda _: None)(engine)
        return take(engine, now)

    monkeypatch.setattr(DataParallelEngine, "step", step)
    return actions.__setitem__


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_learns_and_logs_each_step(run_of):
    run = run_of().train()
    assert run.metrics("step") == list(range(1, 13))
    assert run.metrics("loss")[-1] < run.metrics("loss")[0] - 0.3
    assert run.metrics("alpha")[:7] == pytest.approx([1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1, 1])
    assert run.checkpoints() == ["step-00000008", "step-00000012"]
    events = EventAccumulator(str(run.folder / "tensorboard"), {"histograms": 0}).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(run.metrics("loss"))
    wanted = {"loss/code", "balance_loss", "z_loss", "alpha", "mfu", "router/entropy", "router/dead_experts"}
    assert wanted <= set(events.Tags()["scalars"])
    ledger = json.loads((run.folder / "ledger.json").read_text())
    choices = sum(sum(event.histogram_value.bucket) for event in events.Histograms("experts/code/layer-01"))
    assert choices == 2 * ledger["domains"]["code"]["tokens"] == 2 * 1536


def test_sigterm_saves_and_the_run_goes_on_exactly(run_of, unbroken, at_step):
    run = run_of()
    at_step(2, terminate)
    with pytest.raises(Stopped, match="saved at step 3") as stop:
        run.train()
    assert stop.value.status == 143
    assert json.loads((run.folder / "ledger.json").read_text())["tokens"] == 3 * 256
    assert run.train().outcome() == unbroken


@pytest.mark.parametrize(("step", "kept"), [(1, []), (3, [2]), (5, [4]), (12, [8, 11])])
def test_unreadable_data_loses_no_step(run_of, unbroken, unreadable, step, kept):
    run = run_of()
    for _ in range(2):  # the second try has nothing new to save
        with unreadable(8 * step - 1), pytest.raises(UserError, match="a damaged shard"):
            run.train()
        assert saved_steps(run.folder) == kept
    assert run.train().outcome() == unbroken


def test_a_signal_during_the_last_step_is_not_lost(run_of, unbroken, at_step):
    run = run_of()
    at_step(12, terminate)
    with pytest.raises(Stopped, match="saved at step 12"):
        run.train()
    assert run.train().outcome() == unbroken


def test_each_checkpoint_is_read_once_as_it_is_written(run_of, monkeypatch):
    checksum, read = checkpoints._checksum, []
    monkeypatch.setattr(checkpoints, "_checksum", lambda path: read.append(path) or checksum(path))
    run_of().train()
    assert len(read) == 3


def test_twenty_sigkills_change_nothing(run_of, monkeypatch):
    settings = "train.checkpoint_every=1", "train.routing_warmup_steps=9"
    expected = run_of("out=unbroken", *settings).train().outcome()
    # Slow every stage of a save, so that kills land inside saves too.
    for name in ("sync", "publish", "clear_partial"):
        stage = getattr(checkpoints, name)
        monkeypatch.setattr(checkpoints, name, lambda *a, stage=stage: time.sleep(0.01) or stage(*a))
    take = DataParallelEngine.step
    chance, kills, inside_saves = random.Random(0), 0, 0
    for attempt in range(20):
        run = run_of(f"out=killed-{attempt}", *settings)
        while True:
            reader, writer = os.pipe()
            monkeypatch.setattr(
                DataParallelEngine, "step", lambda *a, w=writer: os.write(w, b".") and take(*a)
            )
            process = multiprocessing.get_context("fork").Process(target=run.train)
            process.start()
            os.close(writer)
            for _ in range(chance.randint(1, 4)):
                os.read(reader, 1)
            time.sleep(chance.uniform(0, 0.05))
            process.kill()
            process.join()
            os.close(reader)
            if process.exitcode != -signal.SIGKILL:
                break
            kills += 1
            inside_saves += any(run.folder.glob("checkpoints/.partial*"))
        assert process.exitcode == 0
        assert run.outcome() == expected
        assert run.checkpoints()[-1] == "step-00000012"
        if kills >= 20:
            break
    assert kills >= 20 and inside_saves


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run_of, unbroken, capsys, damage):
    run = run_of().train()
    newest = run.folder / "checkpoints/step-00000012"
    file = newest / ("checkpoint.json" if damage == "manifest" else "rank-00000.safetensors")
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content if damage == "flipped" else content[:40])
    if damage == "missing":
        file.unlink()
    assert run.train().outcome() == unbroken
    said = capsys.readouterr().err
    assert str(file) in said and "steps 9 to 12" in said


def test_a_later_format_is_refused_and_left_alone(run_of):
    run = run_of().train()
    manifest = run.folder / "checkpoints/step-00000012/checkpoint.json"
    manifest.write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        run.train()
    assert manifest.exists()


def test_a_full_disk_loses_no_earlier_checkpoint(run_of, unbroken, at_step):
    run, limits = run_of("train.keep_checkpoints=1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(4, terminate)
    with pytest.raises(Stopped):
        run.train()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match="step-00000008: cannot be saved"):
            run.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.checkpoints() == ["step-00000005"]
    assert run.train().outcome() == unbroken


@pytest.mark.parametrize("step", [7, 8])
def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(run_of, unbroken, at_step, step):
    run = run_of()
    at_step(step, lambda engine: engine.model.norm.data.fill_(torch.nan))
    with pytest.raises(Diverged, match=f"loss is nan at step {step}"):
        run.train()
    assert run.checkpoints() == ["step-00000004"]
    assert json.loads((run.folder / "run.json").read_text())["state"] == "failed"
    assert run.train().outcome() == unbroken


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("domains.code.weight=0.9", "weight"),
        ("tokenizer.train=310", "tokenizer"),
        ("train.lr=1e-2", "train.lr was 0.003"),
    ],
)
def test_resuming_with_a_changed_setting_is_refused_by_name(run_of, change, named):
    before = run_of().train().outcome()
    with pytest.raises(UserError, match=named):
        run_of(change).train()
    assert run_of().outcome() == before


def test_two_processes_cannot_write_one_run(run_of):
    run = run_of()
    with locked(run.folder), pytest.raises(UserError, match="another process"):
        run.train()
    assert not (run.folder / "metrics.jsonl").exists()


def test_arms_share_their_trunk_and_part_at_the_branch(run_of, capsys):
    full, no_code = (run_of("branch_at=0.5", arm=arm).train() for arm in ("full", "no_code"))
    assert capsys.readouterr().err.count("steps 1 to") == 1
    assert full.metrics("step") == no_code.metrics("step") == list(range(1, 13))
    assert full.metrics("loss")[:6] == no_code.metrics("loss")[:6]
    assert full.metrics("loss")[6] != no_code.metrics("loss")[6]
    ledger = json.loads((no_code.folder / "ledger.json").read_text())
    assert (ledger["tokens"], ledger["domains"]["code"]["tokens"]) == (3072, 768)


def test_a_domain_added_for_another_arm_leaves_a_stopped_run_as_it_was(run_of, small_corpus, at_step):
    expected = run_of("out=unbroken").train()
    at_step(5, terminate)
    with pytest.raises(Stopped):
        run_of().train()
    (extra := small_corpus / "extra.txt").write_text("Some other text. " * 99)
    same_tokenizer = f"tokenizer={prepare_study(expected.study).corpus.tokenizer_file}"
    run = run_of(f"domains.added={{source: {extra}, weight: 0}}", same_tokenizer).train()
    assert run.metrics("loss") == expected.metrics("loss")
    ledger = json.loads((run.folder / "ledger.json").read_text())["domains"]
    assert (ledger["added"]["tokens"], ledger["code"]["tokens"]) == (0, 1536)


@pytest.mark.parametrize("arm", ["full", "no_code"])
def test_auto_precision_cannot_differ_within_a_run_or_a_study(run_of, at_step, monkeypatch, arm):
    at_step(2, terminate)
    with pytest.raises(Stopped):
        run_of().train()
    monkeypatch.setattr("moemix.train.loop.resolve_precision", lambda *_: "bf16")
    with pytest.raises(UserError, match="was trained in fp32"):
        run_of(arm=arm).train()


def test_a_log_that_lost_lines_still_has_no_step_twice(run_of):
    run = run_of().train()
    (run.folder / "metrics.jsonl").unlink()
    for _ in range(2):
        shutil.rmtree(run.folder / "checkpoints/step-00000012")
        assert run.train().metrics("step") == [9, 10, 11, 12]


def test_a_log_loses_only_its_damaged_lines(run_of):
    run = run_of().train()
    lines = (run.folder / "metrics.jsonl").read_bytes().splitlines()
    lines[2] = lines[2][:30]
    (run.folder / "metrics.jsonl").write_bytes(b"\r\n".join(lines))
    shutil.rmtree(run.folder / "checkpoints/step-00000012")
    assert run.train().metrics("step") == [1, 2, *range(4, 13)]


def test_colleagues_can_read_a_checkpoint(run_of):
    manifest, tensors = sorted((run_of().train().folder / "checkpoints/step-00000012").iterdir())
    assert tensors.stat().st_mode == manifest.stat().st_mode
