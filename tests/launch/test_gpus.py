import os
import signal
import threading
import time
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from moemix.common.errors import Stopped, UserError
from moemix.launch import gpus
from moemix.launch.runs import Run

WORK = """
import os, signal, time
from moemix.common.errors import UserError

GPU = os.environ.get("CUDA_VISIBLE_DEVICES")  # CUDA may read it as early as this


def occupy(run):
    gpu = run.folder.with_name(GPU)
    gpu.mkdir()  # fails if another run has this GPU
    time.sleep(0.2)
    run.folder.write_text(GPU)
    gpu.rmdir()


def fail_second(run):
    if run.seed == 1:
        raise UserError("too large")
    occupy(run)


def save_when_told(run):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    run.folder.touch()
    if signal.sigtimedwait([signal.SIGTERM], 60):
        run.folder.write_text("saved")
"""


@pytest.fixture
def runs(tmp_path):
    return [Run("", "full", seed, tmp_path / f"seed-{seed}") for seed in range(3)]


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "gpu_work.py").write_text(WORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return import_module("gpu_work")


def test_each_run_gets_a_gpu_to_itself(runs, work):
    gpus.spread(work.occupy, runs, ["GPU-a", "GPU-b"])
    assert {run.folder.read_text() for run in runs} == {"GPU-a", "GPU-b"}


def test_no_run_begins_after_one_fails(runs, work, capfd):
    with pytest.raises(UserError, match="full/seed-1 ended with status 2"):
        gpus.spread(work.fail_second, runs, ["GPU-a"])
    assert [run.folder.exists() for run in runs] == [True, False, False]
    assert capfd.readouterr().err == "moemix: too large\n"


def test_ctrl_c_has_the_runs_save_and_begins_no_more(runs, work):
    def interrupt():
        while not runs[0].folder.exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(Stopped) as stop:
        gpus.spread(work.save_when_told, runs, ["GPU-a"])
    assert (stop.value.status, runs[0].folder.read_text(), runs[1].folder.exists()) == (130, "saved", False)


def test_busy_and_hidden_gpus_are_left_alone(monkeypatch):
    chosen = []
    monkeypatch.setattr(
        gpus.subprocess, "check_output", lambda *_, **__: "GPU-a, 0\nGPU-b, 70000\nGPU-c, 4\nGPU-d, 1\n"
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="bcd"[index]))
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert (gpus.claim_free_gpus(), chosen) == (["GPU-c", "GPU-d"], [1])
