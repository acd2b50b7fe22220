"""Training speed beside torchtitan and transformers, on the same shapes and batches, in one run.

    python benchmarks/train_step.py reference|proxy|tiny [key=value ...] [--systems ...] [--json OUT]

Ours is the real loop, with its loader, logs and router statistics; only the checkpoint is left out.
Overrides are a study's, such as model.experts=32. The text is the demo's. Attention is plain causal,
as the peers' is, unless model.document_mask=true, which changes ours alone.
`megatron` is our loop on `engine: megatron`, in bf16 or with train.precision=fp8; it needs a GPU.
Each system has a process of its own. The peer needs: pip install torchtitan==0.2.2
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

from moemix.common.errors import UserError, reported_errors
from moemix.common.files import write_text

BEGAN = time.perf_counter()

# model, vocabulary, sequence, sequences a step, the peers' micro-batch, steps
SHAPES = {
    "reference": ("paper-16e", 50_304, 4096, 64, 4, 8),
    "proxy": ("proxy", 50_304, 2048, 128, 32, 16),
    "tiny": ("tiny", 4096, 256, 32, 32, 24),
}
SETTLING_STEPS = 3  # two that compile and tune, and one that captures a CUDA graph
TEXT_VOCAB = 2048
PRECISIONS = ("fp8", "bf16", "fp32")
PEERS = ("torchtitan", "transformers")
OUT_OF_MEMORY = 3  # a peer's exit status


def open_study(arguments: argparse.Namespace, system: str):
    from moemix.launch.demo import write_demo
    from moemix.launch.study import load_study

    model, _, seq_len, batch_size, _, steps = SHAPES[arguments.shape]
    train = {"seq_len": seq_len, "batch_size": batch_size, "tokens": steps * batch_size * seq_len, "lr": 5e-5}
    train |= {"routing_warmup_steps": 0}
    usual = [f"model={model}", "model.document_mask=false", f"train={json.dumps(train)}", "branch_at="]
    # No override may make a row other than its name says.
    fixed = [f"out={system}", "data=data", f"tokenizer.train={TEXT_VOCAB}"]
    fixed += ["engine=megatron" if system == "megatron" else "engine=builtin"]
    fixed += [f"train.precision={system}"] * (system in PRECISIONS)
    return load_study(write_demo(arguments.folder), [*usual, *arguments.overrides, *fixed])


def measure(arguments: argparse.Namespace, system: str) -> Iterator[dict]:
    """A system's row. Ours comes again with its overhead, so that a failure there does not lose it."""
    import torch
    from moemix.launch.plan import prepare_study
    from moemix.launch.runs import find_run
    from moemix.launch.training import make_engine, make_job
    from moemix.train.monitor import peak_flops
    from moemix.train.world import join_world

    study = open_study(arguments, system)
    settings, vocab = study.train, arguments.vocab
    with join_world(settings.device) as world:
        job = make_job(study, prepare_study(study), find_run(study), world)
        if system in PEERS:
            result = measure_peer(system, study.model, job, world, arguments)
        else:
            engine = make_engine(study, find_run(study), vocab, world)
            result, taken = measure_ours(job, engine, world)
            result["masked"] = study.model.document_mask
        on_gpu = world.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(0).ru_maxrss * 1024
        flops = result["tokens_per_s"] * study.model.flops_per_token(vocab, settings.seq_len)
        row = {"system": system, **result, "mfu": flops / peak_flops(world.device), "peak_gib": peak / 2**30}
        yield row
        if arguments.profile and system not in PEERS:
            profile(engine, taken[0], world.device)
        if system in PRECISIONS:
            bare = speed(bare_seconds(engine, taken, world.device), settings.step_tokens)
            yield row | {"loop_overhead": 1 - row["tokens_per_s"] / bare["tokens_per_s"]}


def measure_peer(system: str, config, job, world, arguments: argparse.Namespace) -> dict:
    import torch
    from train_peers import peer_steps

    rows, micro_batch = job.settings.batch_size, arguments.peer_micro_batch
    batches = [job.feed.rows(step * rows, rows)[0] for step in range(job.settings.steps)]
    steps = peer_steps(system, config, arguments.vocab, batches, micro_batch, world.device)
    start_up = time.perf_counter() - BEGAN
    try:
        seconds = timed(steps, world.device)
    except torch.OutOfMemoryError:
        sys.exit(OUT_OF_MEMORY)
    return speed(seconds, job.settings.step_tokens) | {
        "first_step_s": start_up + seconds[0],
        "engine": f"{world.description}, micro-batch {min(micro_batch, rows)}",
    }


def measure_ours(job, engine, world) -> tuple[dict, list]:
    """The figures, and the steps that were taken."""
    from moemix.train.loop import train

    taken, first_step_s, take = [], [], engine.step

    def watched(step):
        result = take(step)
        if not taken:
            result[1].item()
            first_step_s.append(time.perf_counter() - BEGAN)
        taken.append(step)
        return result

    with patch.multiple(engine, step=watched, save=lambda: lambda _: []):
        train(replace(job, make_engine=lambda: engine), world)
    tokens, lines = job.settings.step_tokens, (job.record.folder / "metrics.jsonl").read_text().splitlines()
    figures = speed([tokens / json.loads(line)["tokens_per_s"] for line in lines], tokens)
    return figures | {"first_step_s": first_step_s[0], "engine": engine.description}, taken


def profile(engine, step, device) -> None:
    import torch

    with torch.profiler.profile() as trace:
        engine.step(step)[1].item()
    order = f"self_{'device' if device.type == 'cuda' else 'cpu'}_time_total"
    print(trace.key_averages().table(sort_by=order, row_limit=30), file=sys.stderr)


def bare_seconds(engine, steps: list, device) -> list[float]:
    """The same steps again with no loader, logs or statistics.

    The router's sums are left unused, which drops them wherever routing is compiled.
    """
    from moemix.model import network, router
    from moemix.model.stats import Totals

    totals, route = Totals(*(total.clone() for total in engine.step(steps[0])[0])), router.route
    if engine.graph:
        engine.graph.kind = None  # so that it captures again
    with (
        patch.object(network, "tally", lambda *_: totals),
        patch.object(router, "route", lambda *given: router.Route(*route(*given)[:3])),
    ):
        return timed(map(engine.step, steps), device)


def timed(steps: Iterator, device) -> list[float]:
    """Each step's seconds, taken as the loop takes them: without making the host wait for the device."""
    from moemix.train.monitor import Moment

    moments = [Moment(device), *(Moment(device) for _ in steps)]
    return [end.since(start) for start, end in pairwise(moments)]


def speed(seconds: list[float], step_tokens: int) -> dict:
    settled = seconds[SETTLING_STEPS:]
    usual = median(settled)
    return {"tokens_per_s": step_tokens / usual, "spread": (max(settled) - min(settled)) / usual}


def in_own_process(arguments: argparse.Namespace, system: str, micro_batch: int) -> tuple[dict | None, bool]:
    """The system's last row, if any, and whether it ran to its end."""
    caches = () if arguments.warm else ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    cold = {name: str(arguments.folder / f"{name}-{system}-{micro_batch}") for name in caches}
    command = [sys.executable, *sys.argv, "--only", system, "--folder", str(arguments.folder)]
    command += ["--peer-micro-batch", str(micro_batch)]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | cold)
    if child.returncode == OUT_OF_MEMORY:
        print(f"{system} ran out of memory at micro-batch {micro_batch}", file=sys.stderr)
        if micro_batch > 1:
            return in_own_process(arguments, system, micro_batch // 2)
    rows = [json.loads(line) for line in child.stdout.splitlines() if line.startswith('{"system"')]
    return rows[-1] if rows else None, not child.returncode


def describe(row: dict) -> str:
    overhead = f"  loader, logs and statistics {row['loop_overhead']:.1%}" if "loop_overhead" in row else ""
    lines = [
        f"{row['system']:12} {row['tokens_per_s']:9,.0f} tokens/s  MFU {row['mfu']:5.1%}  "
        f"{row['peak_gib']:5.1f} GiB  first step {row['first_step_s']:5.1f} s{overhead}",
        f"{row['engine']}; steps differ by up to {row['spread']:.1%}",
    ]
    if row.get("masked"):
        lines.append("not like for like: the peers and MFU count attention that the document mask skips")
    return f"\n{'':13}".join(lines)


def set_ratios(rows: list[dict]) -> None:
    peers = {row["system"]: row["tokens_per_s"] for row in rows if row["system"] not in PRECISIONS}
    for row in rows:
        others = peers.keys() - {row["system"]}
        row["ratios"] = {peer: row["tokens_per_s"] / peers[peer] for peer in sorted(others)}


def compare(arguments: argparse.Namespace) -> None:
    import torch
    from moemix.launch.plan import prepare_study

    usual = ["fp8", "bf16", *PEERS] if torch.cuda.device_count() else ["fp32", "transformers"]
    systems, study = arguments.systems or usual, open_study(arguments, "prepared")
    if missing := [name for name in systems if name not in PRECISIONS and not find_spec(name)]:
        raise UserError(f"{missing[0]} is not installed. Install it (see --help), or choose --systems")
    if "torchtitan" in systems and study.model.experts and not torch.cuda.device_count():
        raise UserError("torchtitan's experts need a GPU; choose other --systems")
    if study.train.steps < SETTLING_STEPS + 2:
        raise UserError(f"train.tokens gives {study.train.steps} steps; timing needs {SETTLING_STEPS + 2}")
    prepare_study(study)
    results, failed = [], []
    run = {name: getattr(arguments, name) for name in ("shape", "overrides", "vocab", "warm")}
    run |= {"torch": torch.__version__, "results": results, "failed": failed}
    for system in dict.fromkeys(systems):  # each is reported at once, as a GPU's time may run out
        row, ended = in_own_process(arguments, system, arguments.peer_micro_batch)
        if row:
            results.append(row)
            print(describe(row), flush=True)
        if not ended:
            failed.append(system)
        set_ratios(results)
        if arguments.json:
            write_text(arguments.json, json.dumps(run, indent=1) + "\n")
    for row in results:
        for peer, ratio in row["ratios"].items():
            print(f"{row['system']} is {ratio:.2f}x {peer}")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--systems", nargs="+", choices=[*PRECISIONS, "megatron", *PEERS])
    parser.add_argument("--vocab", type=int, help=f"in place of the shape's; at least {TEXT_VOCAB}")
    parser.add_argument("--peer-micro-batch", type=int, help="in place of the shape's; halved until it fits")
    parser.add_argument("--warm", action="store_true", help="reuse compiled kernels: a quicker first step")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--profile", action="store_true", help="also list where one of our steps goes")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    _, vocab, _, _, micro_batch, _ = SHAPES[arguments.shape]
    arguments.vocab = arguments.vocab or vocab
    arguments.peer_micro_batch = arguments.peer_micro_batch or micro_batch
    if arguments.vocab < TEXT_VOCAB:
        parser.error(f"--vocab: the text has a vocabulary of {TEXT_VOCAB}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: {arguments.json.parent} is not a folder")
    if arguments.only:
        for row in measure(arguments, arguments.only):
            print(json.dumps(row), flush=True)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder = Path(folder)
        compare(arguments)


if __name__ == "__main__":
    with reported_errors():
        main()
