import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from moemix.common.errors import Stopped
from moemix.launch.engine_check import check_engine
from moemix.train.megatron import plan
from moemix.train.weights import load_model
from safetensors.torch import load_file

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.usefixtures("cpu_megatron"),
    pytest.mark.filterwarnings("ignore"),
]

# 20 steps, of which 6 warm the routing up, and every one is clipped.
COMMON = ("train.tokens=5120", "train.clip=0.2", "train.checkpoint_every=10", "model.document_mask=false",
          "model.balance_scope=sequence", "model.heads=4", "model.kv_heads=2")  # fmt: skip
SHORT = "train.tokens=1536"
FOLLOWED = ("loss", "balance_loss", "z_loss", "grad_norm")


@pytest.fixture
def runs(run_of):
    """The built-in engine's finished run, and the same on Megatron, still to train."""

    def make(*settings, **sizes):
        engine = json.dumps({"name": "megatron"} | {f"{name}_parallel": n for name, n in sizes.items()})
        return run_of(*COMMON, *settings, "out=builtin").train(), run_of(
            *COMMON, *settings, f"engine={engine}"
        )

    return make


def assert_alike(run, expected):
    assert run.metrics("step") == list(range(1, run.study.train.steps + 1))
    routing = ("router/entropy", "router/imbalance") if run.study.model.experts else ()
    for name in FOLLOWED + routing:
        assert run.metrics(name) == pytest.approx(expected.metrics(name), rel=1e-4), name
    assert (run.folder / "ledger.json").read_text() == (expected.folder / "ledger.json").read_text()
    ours, theirs = (load_model(each.folder, device="cpu").state_dict() for each in (run, expected))
    # Where a gradient is next to zero, AdamW turns its rounding into part of a step, so a few weights stray.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=run.study.train.lr / 3)
    assert max((ours[name] - right).abs().mean() for name, right in theirs.items()) < 3e-6


def stop_after(monkeypatch, number):
    from moemix.train.megatron.engine import MegatronEngine

    take = MegatronEngine.step

    def step(engine, now):
        if now.number == number - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(engine, now)

    monkeypatch.setattr(MegatronEngine, "step", step)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("model.experts=0", "train.schedule=cosine", "train.weight_decay=0.5", "train.betas=[0.8, 0.9]"),
        ("model.balance_scope=global", "model.top_k=1", "model.rope_theta=500.5", "train.recompute=true"),
    ],
)
def test_the_engines_agree_over_20_steps(runs, settings):
    expected, run = runs(*settings, "train.micro_batch=4")
    assert_alike(run.train(), expected)


def test_experts_on_two_ranks_agree_over_20_steps(runs, on_ranks):
    expected, run = runs(expert=2)
    assert on_ranks(2, run.train) == [0, 0]
    assert_alike(run, expected)


def test_gradients_are_reduced_during_the_last_backward_pass(runs, on_ranks, monkeypatch):
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Bucket
    from moemix.train.megatron import engine

    start, early = Bucket.start_grad_sync, []

    def watched(bucket, **options):
        early.append(torch._C._current_graph_task_id() >= 0)
        start(bucket, **options)

    def train():
        run.train()
        buckets = early.count(False)  # Megatron spends the first step on learning when each is ready
        assert buckets > 3 and early == [False] * buckets + [True] * 5 * buckets

    small = partial(engine.DistributedDataParallelConfig, bucket_size=5000)
    monkeypatch.setattr(engine, "DistributedDataParallelConfig", small)
    monkeypatch.setattr(Bucket, "start_grad_sync", watched)
    # So many experts that some get no token in a pass.
    expected, run = runs(SHORT, "train.micro_batch=1", "train.recompute=true", "model.experts=16", expert=2)
    assert on_ranks(2, train) == [0, 0]
    assert_alike(run, expected)


def test_a_recomputing_pipeline_counts_each_sample_once(runs, on_ranks):
    expected, run = runs(SHORT, "train.recompute=true", "train.micro_batch=2", pipeline=2)
    assert on_ranks(2, run.train) == [0, 0]
    assert_alike(run, expected)


def test_a_resumed_run_is_bit_identical_and_unpickles_nothing(run_of, monkeypatch):
    whole, run = (run_of("engine=megatron", "model.document_mask=false", out) for out in ("out=a", "out=b"))
    whole.train()
    stop_after(monkeypatch, 5)
    with pytest.raises(Stopped):
        run.train()
    files = (run.folder / "checkpoints/step-00000005").iterdir()
    assert sorted(path.name for path in files) == ["checkpoint.json", "rank-00000.safetensors"]
    monkeypatch.delattr(torch, "load")
    monkeypatch.delattr(pickle, "load")
    assert run.train().outcome() == whole.outcome()


def test_a_run_resumes_with_other_parallel_sizes(runs, run_of, on_ranks, monkeypatch):
    expected, run = runs(SHORT, tensor=2)
    stop_after(monkeypatch, 3)
    assert on_ranks(4, run.train) == [143] * 4
    shares = [load_file(path) for path in sorted(run.folder.glob("checkpoints/*/rank-*"))]
    labels, sizes = (
        [label for share in shares for label in share],
        [sum(map(len, s.values())) for s in shares],
    )
    assert len(set(labels)) == len(labels) and len(sizes) == 4 and max(sizes) < 1.1 * min(sizes)
    assert on_ranks(2, run_of(*COMMON, SHORT, "engine=megatron", "engine.expert_parallel=2").train) == [0, 0]
    assert_alike(run, expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_finished_run_frees_its_memory_for_the_next(run_of, monkeypatch, precision):
    from moemix.train.megatron.engine import MegatronEngine

    save, held = MegatronEngine.save, []

    def watched(engine):
        held.extend(weakref.ref(each) for each in (engine.model, *engine.model.parameters()))
        return save(engine)

    monkeypatch.setattr(MegatronEngine, "save", watched)
    run_of("engine=megatron", "model.document_mask=false", SHORT, f"train.precision={precision}").train()
    gc.collect()
    assert {each() is None for each in held} == {True}


def test_packed_documents_attend_as_our_mask_does(runs, monkeypatch):
    """Local layers stand in for Transformer Engine's, with an attention that reads the documents' edges."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from moemix.train.megatron import engine, network

    def attend(_, q, k, v, mask, packed_seq_params, **__):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        assert max(lengths) <= packed_seq_params.max_seqlen_q
        documents = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
        attended = [
            F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True) for qkv in documents
        ]
        return torch.cat(attended, 1).transpose(0, 1)

    def local(*arguments):
        return network.Network(*arguments[:-1], replace(arguments[-1], transformer_engine=False))

    monkeypatch.setattr(plan, "_obstacle", lambda *_: None)
    monkeypatch.setattr(engine, "Network", local)
    monkeypatch.setattr(DotProductAttention, "forward", attend)
    expected, run = runs("model.document_mask=true", "train.tokens=3072")
    assert_alike(run.train(), expected)


def test_a_run_is_scored_and_exported_without_megatron(run_of, small_study, tmp_path):
    settings = ["engine=megatron", "model.document_mask=false", "arms={full: {}}", SHORT]
    run = run_of(*settings).train()
    program = f"""
import sys, pathlib, torch
sys.modules["megatron"] = None
from moemix.launch import evaluation, export, plan, routing, runs, study
loaded = study.load_study({str(small_study)!r}, {settings})
data = plan.prepare_study(loaded)
evaluation.evaluate_study(loaded, data)
routing.analyse_routing(loaded, data)
export.export_model(loaded, runs.find_run(loaded), pathlib.Path({str(tmp_path)!r}, "exported"), None)
assert not torch.distributed.is_initialized()
print(len(evaluation.run_scores(loaded, data, runs.find_run(loaded))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "3"
    assert list((tmp_path / "exported").glob("*.safetensors")) and list(run.folder.glob("routing*"))


def test_a_stopped_check_does_not_promise_to_go_on(run_of, monkeypatch):
    def stopped(job, world):
        raise Stopped("stopped and saved", 2)

    monkeypatch.setattr("moemix.launch.engine_check.train", stopped)
    with pytest.raises(Stopped, match=r"nothing of it is kept$") as stop:
        check_engine(run_of("engine=megatron", "model.document_mask=false").study)
    assert stop.value.status == 130


def test_the_check_passes_in_bf16_and_leaves_nothing_behind(run_of):
    study = run_of("engine=megatron", "model.document_mask=false", "train.precision=bf16").study
    agreements = check_engine(study)
    assert len(agreements) == 6 and all(each.passed for each in agreements), agreements
    assert not list(study.out.iterdir())


@pytest.mark.parametrize(
    ("part", "failing"),
    [
        ("", "gradient norm, first step"),
        ("1.self_attention.q_layernorm", "first gradient of blocks.1.q_norm"),
    ],
)
def test_the_check_finds_gradients_of_the_wrong_scale(run_of, monkeypatch, part, failing):
    from moemix.launch import engine_check
    from moemix.train.megatron import engine

    finish = engine._finish_gradients

    def halve(models, *others, **options):
        finish(models, *others, **options)
        for name, parameter in models[0].named_parameters():
            parameter.main_grad *= 0.5 if part in name else 1

    monkeypatch.setattr(engine, "_finish_gradients", halve)
    monkeypatch.setattr(engine_check, "STEPS", 6)
    agreements = check_engine(run_of("engine=megatron", "model.document_mask=false").study)
    assert failing in [each.name for each in agreements if not each.passed]
