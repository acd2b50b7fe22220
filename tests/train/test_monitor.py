from types import SimpleNamespace

import pytest
import torch
from moemix.train import monitor


@pytest.mark.parametrize(("mkl", "onednn"), [(4, 2), (2, 4)])
def test_the_cpus_peak_is_that_of_its_faster_library(monkeypatch, mkl, onednn):
    """Else MFU passes 100% where a step uses the faster one."""
    spent = []
    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    monkeypatch.setattr(torch, "mm", lambda a, _: spent.append(mkl) or a)
    monkeypatch.setattr(monitor, "matmul", lambda a, _: spent.append(onednn) or a)
    assert monitor.peak_flops.__wrapped__(torch.device("cpu")) == 2 * 1024**3 / 2
