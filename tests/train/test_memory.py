from types import SimpleNamespace

import pytest
import torch
from moemix.common.errors import UserError
from moemix.model.config import ModelConfig
from moemix.train import memory
from moemix.train.settings import TrainSettings

FP8 = SimpleNamespace(precision="fp8", kernels="triton")


@pytest.fixture
def fit_on_h100s(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 78 * 2**30)

    def fit(preset, gpus, **changes):
        world = SimpleNamespace(
            device=torch.device("cuda"), size=gpus, distributed=gpus > 1, description="an H100"
        )
        settings = TrainSettings(**{"tokens": "1T", "seq_len": 4096, "batch_size": 2048, "lr": 1} | changes)
        return memory.fit_to_memory(ModelConfig(preset=preset), 50_304, FP8, settings, world)

    return fit


def test_the_papers_models_fit_without_recomputation(fit_on_h100s):
    for fit in (fit_on_h100s("paper-16e", 1), fit_on_h100s("paper-32e", 8)):
        assert fit.micro_batch in (4, 8, 16) and not fit.recompute


def test_a_graph_is_for_one_gpu_with_memory_to_spare(fit_on_h100s):
    assert fit_on_h100s("proxy", 1).graphed and fit_on_h100s("tiny", 1).graphed
    assert not fit_on_h100s("proxy", 1, cuda_graph=False).graphed
    assert not fit_on_h100s("proxy", 2).graphed
    assert not fit_on_h100s("paper-16e", 1).graphed


def test_long_sequences_are_recomputed(fit_on_h100s):
    assert fit_on_h100s("paper-16e", 1, seq_len=32_768).recompute


def test_what_cannot_fit_says_what_to_change(fit_on_h100s):
    with pytest.raises(UserError, match="torchrun on 2 or more GPUs"):
        fit_on_h100s("paper-32e", 1)
    with pytest.raises(UserError, match=r"leave out train\.micro_batch"):
        fit_on_h100s("paper-16e", 1, micro_batch=512)


@pytest.mark.parametrize(
    ("changes", "message"),
    [(["model=paper-32e", "model.layers=1000"], "GiB"), (["train.precision=fp8"], "Hopper")],
)
def test_it_is_said_before_any_data_is_prepared(run_of, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        run_of("data=fresh", *changes).train()
    assert not (tmp_path / "fresh").exists()
