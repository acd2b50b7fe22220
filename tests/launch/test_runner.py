import json
import shutil
import sys

import pytest
import torch
from moemix.common.errors import UserError
from moemix.common.files import remove, write_json
from moemix.launch.demo import write_demo
from moemix.launch.export import export_blend, export_model
from moemix.launch.plan import prepare_study
from moemix.launch.runner import run_study, runs_left
from moemix.launch.runs import find_run, load_run_model, study_runs
from moemix.launch.study import load_study
from moemix.launch.training import train_run
from moemix.train import loop


def stamps(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("*/seed-*/**/*") if path.suffix[1:] in KEPT}


KEPT = ("jsonl", "safetensors")


def comparisons(study):
    rows = json.loads((study.out / "results.json").read_text())["comparisons"]
    return {(row["arm"], row["metric"]): row for row in rows}


def test_a_study_grows_without_redoing_or_reusing_anything(small_study, capsys):
    study = load_study(small_study)
    assert run_study(study) == study.out / "report.html"
    assert {row["verdict"] for row in comparisons(study).values()} == {"inconclusive"}  # one seed
    before = stamps(study.out)

    grown = ["seeds=[0, 1]", "arms={full: {}, no_math: {drop: [math]}, no_code: {drop: [code]}}"]
    run_study(load_study(small_study, grown))
    assert "4 of 6 runs to train" in capsys.readouterr().err
    assert before and before.items() <= stamps(study.out).items()
    assert {json.loads(path.read_text())["tokens"] for path in study.out.glob("*/*/ledger.json")} == {3072}
    assert comparisons(study)["no_code", "bpb/code"]["delta"] > 0

    before, results = stamps(study.out), comparisons(study)
    with pytest.raises(UserError, match="weights"):
        run_study(load_study(small_study, [*grown, "domains.math.weight=0.4"]))
    assert (stamps(study.out), comparisons(study)) == (before, results)


def test_a_study_mends_what_its_runs_have_lost(small_study, capsys):
    study = load_study(small_study, ["seeds=[0, 1]"])
    run_study(study)
    expected = comparisons(study)
    (study.out / "full/seed-0/ledger.json").unlink()
    write_json(study.out / "full/seed-1/ledger.json", {"tokens": 3}, 1)
    (study.out / "no_code/seed-0/ledger.json").write_text("{")
    next((study.out / "full/seed-0/scores").rglob("*.json")).write_text("{")
    scores = next((study.out / "full/seed-1/scores").rglob("*.json"))
    scores.write_text(scores.read_text().replace('"bits": [\n  ', '"bits": [\n  1'))
    (study.out / "full/seed-1/metrics.jsonl").unlink()
    (study.out / "no_code/seed-0/routing.json").unlink()
    for seed in (0, 1):  # the second has all its results, and so needs no checkpoint
        shutil.rmtree(study.out / f"no_code/seed-{seed}/checkpoints/step-00000012")
    capsys.readouterr()
    run_study(study)
    said = capsys.readouterr().err
    assert said.count(": steps ") == said.count("no_code/seed-0: steps 9 to 12") == 1
    assert comparisons(study) == expected
    assert {json.loads(path.read_text())["tokens"] for path in study.out.glob("*/*/ledger.json")} == {3072}


def test_a_run_that_is_trained_again_keeps_no_result_of_its_first_model(small_study):
    """Another micro-batch rounds otherwise."""
    run_study(first := load_study(small_study))
    run, before = find_run(first), comparisons(first)
    shutil.rmtree(run.folder / "checkpoints")
    again, afresh = (load_study(small_study, ["train.micro_batch=3", *out]) for out in ([], ["out=afresh"]))
    train_run(again, run)
    assert not list(run.folder.glob("scores/*")) and not (run.folder / "routing.json").exists()
    run_study(again)
    run_study(afresh)
    for path in (*run.folder.glob("scores/*/*"), run.folder / "routing.json"):
        assert path.read_text() == (afresh.out / path.relative_to(again.out)).read_text()
    assert comparisons(again) != before


@pytest.mark.parametrize("lost", ["seed-0", "seed-0/checkpoints", "seed-0/checkpoints/*6/rank-*"])
def test_a_seeds_arms_never_branch_from_two_trunks(small_study, lost):
    def arms():
        return {path: stamp for path, stamp in stamps(study.out).items() if "_trunk" not in path.parts}

    run_study(study := load_study(small_study, ["branch_at=0.5"]))
    remove(next(study.out.glob(f"_trunk/{lost}")))
    run_study(study)  # which needs no trunk
    before, other = arms(), load_study(small_study, ["branch_at=0.5", "arms={new: {}}"])
    for command in (run_study, lambda study: train_run(study, find_run(study))):
        with pytest.raises(UserError, match="has lost the checkpoint") as refusal:
            command(other)
    assert before and arms() == before and not list(study.out.glob("new/*/checkpoints/*"))
    named = str(refusal.value).split("\n  ")[1:]
    assert named == [str(run.folder) for run in study_runs(study)]
    for folder in named:
        shutil.rmtree(folder)
    assert run_study(other).exists()


def test_an_arm_of_another_mixture_does_not_hold_a_trunk(small_study):
    run_study(study := load_study(small_study, ["branch_at=0.5"]))
    for name in ("_trunk", "full"):
        shutil.rmtree(study.out / name)
    assert run_study(load_study(small_study, ["branch_at=0.5", "arms={full: {}}", "domains.math.weight=0.4"]))


def test_a_damaged_checkpoint_is_trained_again_once_a_score_needs_it(small_study):
    run_study(study := load_study(small_study))
    run, expected, data = find_run(study), comparisons(study), prepare_study(study)
    next(run.folder.glob("checkpoints/*12/rank-*")).write_bytes(b"damaged")
    assert runs_left(study, data) == []
    next(run.folder.glob("scores/*/*")).unlink()
    assert runs_left(study, data) == [run]
    run_study(study)
    assert comparisons(study) == expected


def test_an_edited_ledger_does_not_cost_a_run_that_has_freed_its_checkpoints(small_study):
    run_study(study := load_study(small_study))
    run = find_run(study)
    shutil.rmtree(run.folder / "checkpoints")
    run.ledger.write_text(run.ledger.read_text().replace("3072", "3073"))
    with pytest.raises(UserError, match=r"ledger\.json: was edited .* Restore this file"):
        run_study(study)
    assert not (run.folder / "checkpoints").exists()


def test_a_finished_study_is_reported_without_torch_or_a_gpu(small_study, monkeypatch):
    run_study(load_study(small_study))
    monkeypatch.setitem(sys.modules, "moemix.launch.training", None)
    assert run_study(load_study(small_study, ["train.device=cuda"])).exists()


def test_a_finished_study_that_lacks_a_score_picks_a_free_gpu_for_it(small_study, monkeypatch):
    study, claims = load_study(small_study, ["train.device=auto", "train.precision=fp32"]), []
    run_study(study)
    monkeypatch.setattr("moemix.launch.training.claim_free_gpus", lambda: claims.append(1) or [])
    next(study.out.glob("full/seed-0/scores/*/*.json")).unlink()
    run_study(study)
    assert claims == [1]


def test_diverged_runs_are_reported_and_then_raised(small_study, capsys):
    study = load_study(small_study, ["train.lr=1e30", "branch_at=0.5"])
    for _ in range(2):  # each command tries the trunk once, and not once for each arm
        with pytest.raises(UserError, match="2 runs diverged"):
            run_study(study)
        assert capsys.readouterr().err.count("_trunk/seed-0: steps 1 to") == 1
    assert "failed" in (study.out / "report.html").read_text()


def test_reading_records_grows_with_the_runs_and_not_with_their_square(small_study, monkeypatch):
    check, read = loop.refuse_other_precision, []
    monkeypatch.setattr(
        loop, "refuse_other_precision", lambda these, to: read.extend(these) or check(these, to)
    )
    run_study(load_study(small_study, ["seeds=[0, 1, 2, 3]", "train.tokens=1536", "model.experts=0"]))
    assert len({path for path in read if path.exists()}) == 8 and len(read) <= 3 * 8


def test_several_models_branch_and_report(small_study):
    models = "models={moe: {hidden: 32}, dense: {hidden: 32, experts: 0}}"
    study = load_study(small_study, ["model=", models, "branch_at=0.5"])
    run_study(study)
    rows = json.loads((study.out / "results.json").read_text())["comparisons"]
    assert {row["model"] for row in rows} == {"moe", "dense"}
    assert (study.out / "dense/no_code/seed-0/ledger.json").exists()


def test_an_export_gives_the_runs_logits_and_tokens_in_transformers(small_study, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    study = load_study(small_study)
    run = find_run(study, "no_code")
    with pytest.raises(UserError, match="train it first"):
        export_model(study, run, tmp_path / "hf")
    train_run(study, run)
    with pytest.raises(UserError, match="train it further"):
        export_model(study, run, tmp_path / "hf", step=13)
    export_model(study, run, tmp_path / "hf")
    tokens = AutoTokenizer.from_pretrained(tmp_path / "hf")("def mean(data):", return_tensors="pt").input_ids
    ours = load_run_model(run, device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(tokens).logits
    torch.testing.assert_close(ours.logits(ours.hidden(tokens)[0]), theirs, rtol=0, atol=1e-5)

    export_blend(study, run, tmp_path / "blend.txt")
    weights = [float(line.split()[0]) for line in (tmp_path / "blend.txt").read_text().splitlines()]
    assert sorted(weights) == pytest.approx([0.4, 0.6], abs=0.011)


def test_the_demo_finds_text_for_each_domain(tmp_path, monkeypatch):
    monkeypatch.setattr("moemix.launch.demo.DOMAIN_CHARACTERS", 50_000)
    study = load_study(write_demo(tmp_path))
    for domain in study.domains.values():
        with open(domain.source) as lines:  # noqa: PTH123
            assert sum(len(json.loads(line)["text"]) for line in lines) >= 50_000


def test_the_demo_does_not_run_a_users_own_study(small_study):
    with pytest.raises(UserError, match="is not the demo's"):
        write_demo(small_study.parent)
    assert list(small_study.parent.iterdir()) == [small_study]


def test_an_empty_name_is_not_the_baseline(small_study):
    with pytest.raises(UserError, match="unknown arm ''"):
        find_run(load_study(small_study), "")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_fast_path_trains_and_resumes_as_the_reference_does(small_study, precision):
    if precision == "fp8" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs Hopper")
    shared = ["model=tiny", "branch_at=0.5", "train.seq_len=128", "train.tokens=30k", "max_epochs=9"]
    studies = [
        load_study(small_study, [*shared, "out=plain"]),
        load_study(small_study, [*shared, "train.device=cuda", f"train.precision={precision}"]),
    ]
    losses = []
    for study in studies:
        run_study(study)
        lines = (find_run(study).folder / "metrics.jsonl").read_text().splitlines()
        losses.append([json.loads(line)["loss"] for line in lines])
    assert "Triton" in (find_run(studies[1]).folder / "run.json").read_text()
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


def test_runs_spread_over_gpus_share_their_trunk_and_give_the_same_results(small_study, monkeypatch):
    settings = ["branch_at=0.5", "train.device=auto", "train.precision=fp32"]
    in_turn, at_once = (load_study(small_study, [*settings, f"out={out}"]) for out in ("in-turn", "at-once"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("moemix.launch.training.claim_free_gpus", list)
    run_study(in_turn)
    monkeypatch.setattr("moemix.launch.training.claim_free_gpus", lambda: ["GPU-a", "GPU-b"])  # no such GPUs
    run_study(at_once)
    assert comparisons(at_once) == comparisons(in_turn)
