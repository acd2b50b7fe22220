"""A ten-trillion-token mixture's start beside Megatron's blend index, and the loader's speed.

    python benchmarks/mixture.py CORPUS

CORPUS is a folder with one record file for each domain. The peer needs `pip install megatron-core`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from moemix.data_mix.pool import ENTRY, Pool, token_hashes
from moemix.launch.plan import prepare_study
from moemix.launch.study import load_study

TOKENS = 10**13
PEER_SAMPLES = 10**8
LOADS = [(32, 256, 1), (64, 4096, 1), (32, 256, 8), (2048, 4096, 256)]  # batch size, length, ranks

OURS = """
import re, sys, time
from moemix.launch.plan import prepare_study
from moemix.launch.study import load_study
study, start = load_study(sys.argv[1]), time.process_time()
mixture = prepare_study(study).mixture("without_first", 0)
mixture.batch(int(float(sys.argv[2]) * (study.train.steps - 1)) * study.train.batch_size, 8)
print(time.process_time() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
PEER = f"""
import sys, time, numpy
from megatron.core.datasets import helpers
start, domains = time.process_time(), int(sys.argv[1])
indices = numpy.zeros({PEER_SAMPLES}, numpy.int16), numpy.zeros({PEER_SAMPLES}, numpy.int64)
helpers.build_blending_indices(*indices, [1 / domains] * domains, domains, {PEER_SAMPLES}, False)
print(time.process_time() - start, sum(index.nbytes for index in indices))
"""


def run(*arguments: object) -> tuple[list[str], str]:
    """What a new Python process prints, and how long it takes from start to end."""
    before = os.times()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True)
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
    return done.stdout.split(), f"{user + system:.2f} CPU s, {wall:.2f} s"


def starting(file: Path, domains: int) -> None:
    for part in (0, 0.5, 1):
        (seconds, peak), whole = run("-c", OURS, file, part)
        print(f"first batch, {part:4.0%} into 10T: {float(seconds):.3f} CPU s", end="; ")
        print(f"whole process {whole}, {int(peak) * 1024 / 1e6:.0f} MB")
    print(f"moemix plan: {run('-m', 'moemix.launch', 'plan', file)[1]}")
    seconds, size = map(float, run("-c", PEER, domains)[0][-2:])
    scale = TOKENS / 4096 / PEER_SAMPLES
    print(f"Megatron's blend index, {PEER_SAMPLES:.0e} samples: {seconds:.2f} s, {size / 1e6:.0f} MB")
    print(f"  scaled to 10T tokens: {seconds * scale:.0f} s, {size * scale / 1e9:.1f} GB")


def loading(file: Path) -> None:
    for batch_size, length, ranks in LOADS:
        study = load_study(file, [f"train.batch_size={batch_size}", f"train.seq_len={length}"])
        data, rows, rates = prepare_study(study), batch_size // ranks, []
        for arm in study.arms:
            mixture, steps = (
                data.mixture(arm, 0),
                range(study.branch_step, study.branch_step + 40_000 // rows),
            )
            start = time.process_time()
            for step in steps:
                mixture.batch(step * batch_size, rows)
            rates.append(f"{arm} {len(steps) * rows * length / (time.process_time() - start) / 1e6:.0f}M")
        print(f"{rows} rows of each {batch_size} x {length}, tokens a CPU second: {', '.join(rates)}")


def many_shards(folder: Path, count: int) -> None:
    """A synthetic pool, with 20 documents of 500 tokens in each shard."""
    ids, starts = np.arange(10_000, dtype=np.uint16), np.arange(0, 10_000, 500)
    entries = np.zeros((count, len(starts)), ENTRY)
    entries["shard"], entries["start"] = np.arange(count)[:, None], starts
    entries["length"] = entries["stored"] = 500
    entries["hash"] = token_hashes(ids, starts, starts + 499)
    shards = [(folder.resolve() / f"{number}.bin", "uint16") for number in range(count)]
    for path, _ in shards:
        ids.tofile(path)
    Pool.write("many", 0, shards, [entries.ravel()], folder / "many")
    began = time.process_time()
    pool = Pool(folder / "many")
    print(f"{count:,} shards: opened in {time.process_time() - began:.3f} CPU s", end="")
    for length in (256, 4096):
        places = np.random.default_rng(0).integers(pool.tokens - length, size=20_000).tolist()
        began = time.process_time()
        for place in places:
            pool.read(place, length + 1)
        print(
            f"; windows of {length}: {len(places) * length / (time.process_time() - began) / 1e6:.0f}M",
            end="",
        )
    print(" tokens a CPU second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    files = sorted(arguments.corpus.resolve().iterdir())
    domains = {f"d{number}": {"source": str(file), "weight": 1} for number, file in enumerate(files)}
    study = {
        "out": "runs",
        "tokenizer": arguments.tokenizer,
        "domains": domains,
        "model": "paper-16e",
        "train": {"tokens": TOKENS, "seq_len": 4096, "batch_size": 2048},
        "arms": {"full": {}, "without_first": {"drop": ["d0"]}, "mostly_first": {"weights": {"d0": 0.6}}},
        "branch_at": 0.6,
        "max_epochs": 1e9,
    }
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "study.yaml"
        file.write_text(json.dumps(study))
        prepare_study(load_study(file))
        starting(file, len(domains))
        loading(file)
        for count in (100, 3000):
            many_shards(Path(scratch), count)


if __name__ == "__main__":
    main()
