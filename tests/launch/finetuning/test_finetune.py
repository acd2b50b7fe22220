import gc
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from moemix import launch
from moemix.code_data.perturb.kinds import KINDS
from moemix.common.errors import Stopped, UserError
from moemix.common.records import read_records, write_records
from moemix.eval.evaluate import evaluate_tasks
from moemix.eval.hugging_face import from_hf, load_hf_model
from moemix.eval.scores import Scores
from moemix.eval.settings import EvalSettings
from moemix.launch.finetuning import runner
from moemix.launch.finetuning.plan import plan_finetune
from moemix.launch.finetuning.settings import load_finetune
from moemix.launch.runs import find_run
from moemix.launch.study import load_study
from moemix.launch.training import train_run
from moemix.train.data_parallel import ShardedEngine
from moemix.train.monitor import Diverged
from transformers import AutoModelForCausalLM, AutoTokenizer


def logged(folder, name="loss"):
    return [record.fields[name] for record in read_records(folder / "metrics.jsonl")]


def request(prompt):
    return prompt.rpartition("User:\n")[2].removesuffix("\n\nAssistant:\n")


def test_arms_share_stages_and_reach_a_report_grouped_by_axis(load, monkeypatch):
    arms = """arms={code: code, two: [code, {data: prose, train: {max_steps: 2}}], base: [],
        bare: {data: {set: code, perturb: remove-comments}},
        renamed: {data: {set: code, perturb: rename-variables}}}"""
    settings, steps, take = load(arms, "seeds=[0, 1]"), [], ShardedEngine.step
    monkeypatch.setattr(ShardedEngine, "step", lambda *given: steps.append(1) or take(*given))
    assert "Perturbations grouped by axis" in runner.finetune(settings).read_text()
    assert len(steps) == 2 * (3 + 2 + 3 + 3)

    results = json.loads((settings.out / "results.json").read_text())
    delta = {row["arm"]: row["delta"] for row in results["comparisons"] if row["metric"] == "bpb/code"}
    assert delta["base"] > 0
    groups = {(row["axis"], row["place"]): row for row in results["axes"] if row["metric"] == "bpb/code"}
    assert groups["target", "semantic"]["delta"] == pytest.approx((delta["bare"] + delta["renamed"]) / 2)
    assert groups["target", "semantic"]["low"] is not None
    rows = {row["arm"]: row for row in results["samples"]}
    assert rows["bare"]["rho"] < 1
    assert (rows["bare"]["changed"], rows["code"]["changed"]) == (56, None)
    assert rows["bare"]["samples"] == rows["code"]["samples"] == 56
    ledger = json.loads((settings.out / "two/seed-1/ledger.json").read_text())
    assert ledger["parts"] == [{"data": "prose", "samples": 12}]

    monkeypatch.setattr(runner, "evaluate_benchmark", None)
    monkeypatch.setattr(runner, "write_report", lambda *_: None)
    runner.finetune(settings)
    assert len(steps) == 22


@pytest.mark.parametrize("own", [False, True])
def test_an_export_holds_the_weights_and_format_that_training_and_evaluation_use(
    tune, tmp_path, small_study, shared, own
):
    overrides = ["arms={one: code, two: [code, {data: prose, train: {max_steps: 1, batch_size: 40}}]}"]
    if own:
        text = small_study.read_text().replace("seq_len: 32, batch_size: 8", "seq_len: 128, batch_size: 2")
        small_study.write_text(text.replace("tiny,", "tiny, document_mask: false,"))
        study = load_study(small_study)
        with pytest.raises(UserError, match="is missing; first run `moemix study"):
            tune(f"model={small_study}")
        train_run(study, find_run(study))
        (changed := small_study.with_name("changed.yaml")).write_text(
            small_study.read_text().replace("lr: 3e-3", "lr: 1e-3")
        )
        with pytest.raises(UserError, match="other settings"):
            tune(f"model={changed}")
        overrides += [f"model={small_study}", "train.seq_len=128"]
    settings = tune(*overrides)
    runner.export_finetuned(settings, tmp_path / "hf", arm="one")
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "hf") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )

    def nats(prompt, response):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        asked = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids)
        ids = torch.tensor(tokenizer.apply_chat_template(turns).input_ids)
        assert ids[-1] == tokenizer.eos_token_id
        with torch.no_grad():
            return torch.nn.functional.cross_entropy(
                model(ids[None]).logits[0, asked - 1 : -1], ids[asked:], reduction="none"
            )

    held = [record.fields for record in read_records(plan_finetune(settings).held_out["prose"])]
    held = [item | {"prompt": request(item["prompt"])} for item in held]
    write_records(tmp_path / "held.jsonl", held)
    scores = Scores.load(next((settings.out / "one/seed-0/scores").glob("domain-prose-*")))
    assert scores.bits == pytest.approx(
        [nats(**item)[:-1].sum().item() / math.log(2) for item in held], rel=1e-4
    )

    task = {"name": "again", "source": str(tmp_path / "held.jsonl"), "prompt": "{{prompt}}"}
    (again,) = evaluate_tasks(
        from_hf(model, tokenizer), EvalSettings(tasks=[task | {"answer": "{{response}}"}])
    )
    assert again.bits == pytest.approx(scores.bits, rel=1e-4)

    # The second stage's only step reads all of its set, with the weights that the first one ended on.
    prose = (record.fields for record in read_records(shared / "prose.jsonl"))
    pairs = [(f"{fields['instruction']}\n\nBe brief.", fields["response"]) for fields in prose]
    trained = [nats(*pair) for pair in pairs if pair[0] not in [item["prompt"] for item in held]]
    assert logged(settings.out / "two/seed-0") == pytest.approx([torch.cat(trained).mean().item()], rel=1e-4)
    with pytest.raises(UserError, match="already exists"):
        runner.export_finetuned(settings, tmp_path / "hf")


def test_a_stopped_run_goes_on_to_the_same_weights(tune, monkeypatch):
    whole, take = tune("out=whole").out / "code/seed-0", ShardedEngine.step
    with monkeypatch.context() as patch:
        patch.setattr(
            ShardedEngine, "step", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or take(*given)
        )
        with pytest.raises(Stopped, match="step 2"):
            tune()
    resumed = tune().out / "code/seed-0"
    name = "checkpoints/step-00000003/rank-00000.safetensors"
    assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    assert logged(resumed) == logged(whole)


def test_a_changed_setting_never_takes_the_place_of_finished_work(tune, tmp_path):
    run = tune().out / "code/seed-0"
    first, losses = run.resolve(), logged(run)
    with pytest.raises(UserError, match=r"train\.lr was 0\.003, and is now 0\.001"):
        tune("train.lr=1e-3", "arms.prose=prose", arm="prose")
    assert run.resolve() == first
    assert not (tmp_path / "tuned/prose").exists()
    run.unlink()
    tune("train.lr=1e-3")
    assert logged(run)[1:] != losses[1:]
    assert logged(first) == losses

    for name in ("full/seed-0/run.json", "tiny/full/seed-0/run.json", "report.html"):  # a study's
        write_records(tmp_path / name, [])
        with pytest.raises(UserError, match=f"{name}: is in the way"):
            tune("out=.")
        (tmp_path / name).unlink()


def test_arms_cannot_differ_in_what_auto_precision_meant(tune, monkeypatch):
    tune()
    monkeypatch.setattr("moemix.train.loop.resolve_precision", lambda _, asked: asked.replace("auto", "bf16"))
    with pytest.raises(UserError, match="was trained in fp32, and here the precision would be bf16"):
        tune("arms.prose=prose")
    tune("arms.prose={data: prose, train: {precision: bf16}}")


def test_deleted_checkpoints_are_trained_again_only_for_new_scores(tune, load, tmp_path, shared):
    run = tune().out / "code/seed-0"
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="has no checkpoint"):
        runner.export_finetuned(tune(), tmp_path / "hf")
    task = f"name: t, source: {shared}/code.jsonl, prompt: '{{{{rank}}}}', answer: '{{{{output}}}}'"
    first = next(run.glob("scores/domain-code-*"))
    written = first.stat().st_mtime_ns
    tune(f"eval={{limit: 2, tasks: [{{{task}}}]}}")
    assert len(list(run.glob("scores/task-t-*"))) == 1
    assert first.stat().st_mtime_ns > written  # it was of the first model


def test_arms_never_rest_on_two_trainings_of_a_stage(tune):
    second = "{data: prose, train: {max_steps: %d}}"
    out = tune(f"arms.two=[code, {second % 1}]").out
    shutil.rmtree(out / "code/seed-0/checkpoints")
    with pytest.raises(UserError, match="has lost the checkpoint") as refusal:
        tune(f"arms.three=[code, {second % 2}]")
    (named,) = str(refusal.value).split("\n  ")[1:]
    assert Path(named).samefile(out / "two/seed-0")
    shutil.rmtree(named)
    assert len(logged(tune(f"arms.three=[code, {second % 2}]").out / "three/seed-0")) == 2


def test_a_base_that_was_trained_again_is_another_base(tune, small_study):
    text = small_study.read_text().replace("seq_len: 32, batch_size: 8", "seq_len: 128, batch_size: 2")
    small_study.write_text(text)
    train_run(study := load_study(small_study), run := find_run(study))
    tune(f"model={small_study}")
    shutil.rmtree(run.folder / "checkpoints")
    tune(f"model={small_study}")  # which is scored, and needs no base
    train_run(load_study(small_study, ["train.micro_batch=1"]), run)  # which rounds otherwise
    with pytest.raises(UserError, match="base_weights was"):
        tune(f"model={small_study}")


def test_damaged_scores_are_made_again_and_never_from_an_earlier_checkpoint(tune):
    kept = "train.checkpoint_every=1", "train.keep_checkpoints=0"
    run = tune(*kept).out / "code/seed-0"
    path = next(run.glob("scores/domain-code-*"))
    whole = path.read_text()
    path.write_text(whole[:50])
    shutil.rmtree(run / "checkpoints/step-00000003")
    tune(*kept)
    assert path.read_text() == whole


def test_an_export_survives_the_bases_settings_and_names_a_full_disk(tune, tmp_path, shared, disk_full_at):
    base = shutil.copytree(shared / "base", tmp_path / "base")
    (base / "generation_config.json").write_text('{"temperature": 0.7}')  # which transformers will not save
    tokenizer = AutoTokenizer.from_pretrained(base, chat_template={"default": "a", "tool_use": "b"})
    tokenizer.add_tokens(["x" * 200_000])  # so that the weights fit on the disk, and this does not
    tokenizer.save_pretrained(base)
    settings = tune("model=./base", "arms.code=[]", "held_out=0")
    plan = plan_finetune(settings)
    with disk_full_at(150_000), pytest.raises(UserError, match="File too large"):
        runner.export(plan.bases[""], None, tmp_path / "hf")
    assert not list(tmp_path.glob("*hf"))

    runner.export_finetuned(settings, tmp_path / "hf")
    assert load_hf_model(tmp_path / "hf").chat
    assert len({path.stat().st_mode for path in (tmp_path / "hf").iterdir()}) == 1


def test_a_finished_run_frees_its_weights_without_waiting_for_the_collector(tune, monkeypatch):
    alive, take = weakref.WeakSet(), ShardedEngine.step
    monkeypatch.setattr(ShardedEngine, "step", lambda *g: alive.update(g[0].model.modules()) or take(*g))
    tune("out=first")  # imports hold on to the frames that made them
    alive.clear()
    gc.disable()
    try:
        tune("train.recompute=true")
        assert not list(alive)
    finally:
        gc.enable()


def test_two_ranks_train_as_one_does(tune, tmp_path):
    arms = "arms={two: [code, prose]}"
    alone = tune(arms, "out=alone").out / "two/seed-0"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command += [
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "moemix.launch",
        "finetune",
        tmp_path / "f.yaml",
        arms,
    ]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    for name in ("loss", "grad_norm"):
        assert logged(tmp_path / "tuned/two/seed-0", name) == pytest.approx(logged(alone, name), rel=1e-3)
    assert (tmp_path / "tuned/report.html").exists()


def test_a_diverged_run_is_reported_and_the_others_go_on(load):
    settings = load("arms={wild: [{data: code, train: {lr: 1e30}}, prose], code: code}")
    with pytest.raises(Diverged, match="such as wild/seed-0"):
        runner.finetune(settings)
    results = json.loads((settings.out / "results.json").read_text())
    assert [row["state"] for row in results["runs"]] == ["failed", "finished"]
    assert any("not finite" in warning for warning in results["warnings"])


def test_shipped_files_hold_the_papers_settings():
    folder = Path(launch.__file__).with_name("configs") / "finetune"
    files = {path.stem: load_finetune(path) for path in folder.glob("*.yaml")}
    assert {part.perturb for part in files["perturbations"].parts} == {None, *KINDS}
    assert sum("language" in part.where for part in files["languages"].parts) == 10
    train = files["code-vs-prose"].train.resolve(120_000, 2048)
    assert (train.steps, train.lr_at(375), train.batch_size) == (3750, 1e-5, 64)
    codeio = files["codeio-ablations"]
    first, second = (codeio.tuning(stage).resolve(102_400, 4096) for stage in codeio.arms["codeio"])
    assert (first.steps * first.batch_size, first.lr_at(first.steps), second.steps) == (102_400, 1e-5, 700)
    assert max(map(second.lr_at, range(1, 701))) == pytest.approx(3e-5)
    assert second.lr_at(700) == pytest.approx(1e-6, rel=1e-2)
