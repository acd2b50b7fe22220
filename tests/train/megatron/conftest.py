import contextlib
import functools
import gc
import warnings
from unittest.mock import MagicMock

import pytest
import torch
from moemix.train.megatron import plan


def _on_the_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _to_the_host(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


@pytest.fixture
def cpu_megatron(monkeypatch):
    """Let Megatron-Core take the CPU for a GPU. None of its arithmetic or communication is replaced."""
    with warnings.catch_warnings(action="ignore"):
        from megatron.core import parallel_state
        from megatron.core.tensor_parallel import random
        from megatron.core.transformer.moe import token_dispatcher
        from moemix.train.megatron import engine

    stream, kind = MagicMock(), torch.Tensor.type
    monkeypatch.setattr(plan, "DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(token_dispatcher.MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", stream)
    monkeypatch.setattr(token_dispatcher, "maybe_move_tensor_to_cpu", _to_the_host)
    monkeypatch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
    monkeypatch.setattr(random, "_get_cuda_rng_state", lambda **_: torch.get_rng_state())
    monkeypatch.setattr(random, "_set_cuda_rng_state", lambda *_, **__: None)
    monkeypatch.setattr(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(
        torch.Tensor, "type", lambda x, *to: kind(x, *to) if to else kind(x).replace(".", ".cuda.")
    )
    with torch.device("cpu"):  # which lists the factories once, and must not list their stand-ins
        torch.empty(())
    for name in ("zeros", "ones", "empty", "tensor"):
        monkeypatch.setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    with torch.compiler.set_stance("force_eager"):
        yield
    # A forked rank would hang on freeing a group whose threads it has not inherited.
    parallel_state.destroy_model_parallel()
    for name, value in vars(parallel_state).items():
        if isinstance(value, torch.distributed.ProcessGroup):  # it overlooks some
            setattr(parallel_state, name, None)
    engine._make_groups.cache_clear()
    gc.collect()
