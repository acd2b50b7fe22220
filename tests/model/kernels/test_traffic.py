"""The benchmarks' count of a step's bytes, against formulas."""

import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def test_a_step_moves_what_its_kernels_need_and_copies_no_activation(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(BENCHMARKS / "train_traffic.py")
    monkeypatch.setitem(script["SHAPES"], "one pass", ("proxy", 2048, 2048, 32, 32, 1))
    moved, stream = script["count_step"]("one pass", "bf16").bytes, 2 * 512 * 32 * 2048
    assert moved["_norm"] == pytest.approx((20 * (2 + 4) + 2) * stream, rel=1e-3)
    # Autograd or a stray layout would add or copy the stream in each of the 20 layers.
    assert (
        sum(size for name, size in moved.items() if name in ("add", "add_", "clone", "copy_")) < 50 * stream
    )
