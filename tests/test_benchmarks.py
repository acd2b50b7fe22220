"""The scripts that check a GPU reach into the training loop, so a change there must not break them unseen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from moemix.eval.scores import Scores

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
T_OF_TWO = 12.706  # Student's 97.5% point, with one degree of freedom


def run(script, *arguments):
    return subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], text=True)


def test_the_training_benchmark_compares_the_loop_with_a_peer(tmp_path):
    small = ["train.seq_len=32", "train.batch_size=4", "train.tokens=640", "train.device=cpu"]
    systems = ["--systems", "fp32", "transformers"]
    printed = run("train_step.py", "tiny", *small, *systems, "--profile", "--json", tmp_path / "out.json")
    ours, peer = json.loads((tmp_path / "out.json").read_text())["results"]
    ratio = ours["tokens_per_s"] / peer["tokens_per_s"]
    assert ours["ratios"] == {"transformers": ratio} and f"fp32 is {ratio:.2f}x transformers" in printed
    assert ours.keys() - peer.keys() == {"loop_overhead", "masked"}


def test_precisions_are_compared_seed_by_seed(small_study):
    printed = run("precision_quality.py", small_study, "seeds=[0, 1]", "train.device=cpu", "--simulate")

    def bits_per_byte(precision, seed):
        files = small_study.parent.glob(f"out/_simulated/{precision}/full/seed-{seed}/scores/*/domain-*")
        bits, size = np.sum([(one.bits.sum(), one.bytes.sum()) for one in map(Scores.load, files)], 0)
        return bits / size

    first, second = (100 * (bits_per_byte("fp8", seed) / bits_per_byte("bf16", seed) - 1) for seed in (0, 1))
    mean, margin = (first + second) / 2, T_OF_TWO * abs(first - second) / 2
    found = [float(figure) for figure in re.findall(r"([-+][\d.]+)%", printed)]
    assert margin and found == pytest.approx([mean, mean - margin, mean + margin], abs=0.006)
