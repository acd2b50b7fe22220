import json
import re
import shutil

import numpy as np
import pytest
from moemix.common.errors import UserError
from moemix.common.records import write_records
from moemix.launch import perturbed
from moemix.launch.contrasts import study_contrasts
from moemix.launch.plan import plan_study, prepare_study
from moemix.launch.plan_text import describe_plan
from moemix.launch.runs import run_record, study_runs
from moemix.launch.study import load_study

STUDY = """
out: runs
tokenizer: {train: 300}
held_out: 1500
domains:
  web: {source: web.jsonl, weight: 0.5}
  code: {source: code.jsonl, weight: 0.3}
  more: {sources: {a: a.jsonl, b: b.jsonl}, weight: 0.2}
model: {preset: tiny, hidden: 32, head_size: 16, experts: 4, expert_width: 32}
train: {tokens: 3200, seq_len: 16, batch_size: 20, device: cpu}
arms:
  full: {}
  no_web: {drop: [web]}
"""
BARE = "arms.bare={perturb: {code: remove-comments}}"


def program(name, comment=True):
    return f"def f{name}(count):\n" + f"    # about {name}\n" * comment + "    return count + 1\n"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_records(
        folder / "web.jsonl", ({"text": f"The weather on day {day} was fine."} for day in range(300))
    )
    for name, count in (("a", 90), ("b", 30)):
        write_records(folder / f"{name}.jsonl", ({"text": program(f"{name}{n}")} for n in range(count)))
    texts = [program(n, comment) for n in range(200) for comment in (True, False)]
    write_records(
        folder / "code.jsonl", ({"text": text} for text in [*texts, *map("Only words, {}.".format, range(9))])
    )
    (folder / "study.yaml").write_text(STUDY)
    return folder / "study.yaml"


def prepared(file, *overrides):
    study = load_study(file, overrides)
    return study, prepare_study(study, workers=1)


def test_the_pool_is_the_training_documents_perturbed_and_holds_nothing_held_out(file):
    _, data = prepared(file, BARE)
    corpus, (pool,) = data.corpus, data.perturbed["code", "remove-comments"]
    held = set(corpus.texts(corpus.held_out["code"]))
    bare = [
        "".join(line for line in text.splitlines(True) if "#" not in line)
        for text in corpus.texts(corpus.pools["code"][0])
    ]
    assert held & set(bare)
    assert list(corpus.texts(pool)) == [text for text in bare if text not in held]
    assert any("#" in text for text in held)


@pytest.mark.parametrize("branch", [[], ["branch_at=0.5"]])
def test_only_the_domain_changes_and_no_other_run(file, branch):
    study, data = prepared(
        file, *branch, "arms.new={perturb: {code: remove-comments, more: rename-variables}}"
    )
    full, new = (data.mixture(arm, 0) for arm in ("full", "new"))
    first, second = full.batch(0, 200), new.batch(0, 200)
    assert np.array_equal(first.domains, second.domains)
    same = (first.domains == full.domains.index("web")) | (np.arange(200) < study.branch_step * 20)
    assert np.array_equal(first.tokens[same], second.tokens[same])
    assert {new.pools[number].name for number in second.pools[~same]} == {
        "code/remove-comments", "more/a/rename-variables", "more/b/rename-variables",
    }  # fmt: skip

    def records(study, data):
        runs = study_runs(study) + study_runs(study, trunks=True)
        return {run.arm: run_record(study, data, run).settings for run in runs}

    before, after = prepared(file, *branch), records(study, data)
    assert after.pop("new") != after["full"]
    assert after == records(*before)
    assert plan_study(*before)["arms"]["full"] == plan_study(study, data)["arms"]["full"]


def test_the_plan_and_the_comparison_show_it(file):
    study, data = prepared(file, BARE, "arms.renamed={perturb: {code: rename-variables}}")
    plan = plan_study(study, data)
    pools = plan["arms"]["bare"]["domains"]["code"]["pools"]
    assert {name: line["tokens"] for name, line in pools.items()} == {"code": 0, "code/remove-comments": 960}
    assert "code/remove-comments has ρ = 0." in describe_plan(plan)
    assert "same data" not in describe_plan(plan)
    contrast = study_contrasts(study, plan["arms"])[1]
    assert contrast.primary == ("bpb/code",)
    assert contrast.facts == {
        "shrank": {"code": 960},
        "grew": {"code/remove-comments": 960},
        "unequal_repetition": {},
    }


def test_a_perturbed_pool_s_epochs_add_to_the_trunk_s(file):
    overrides = [BARE, "branch_at=0.5", "domains.code.weight=30", "train.tokens=6400"]
    plan = plan_study(*prepared(file, *overrides))
    full, bare = (plan["arms"][arm]["domains"]["code"] for arm in ("full", "bare"))
    trunk, branch = (line["epochs"] for line in bare["pools"].values())
    assert bare["epochs"] == pytest.approx(trunk + branch)
    assert f"about {trunk:.0%} of its samples" in describe_plan(plan)
    with pytest.raises(UserError, match=r"code: .* in arm bare"):
        plan_study(*prepared(file, *overrides, f"max_epochs={(full['epochs'] + bare['epochs']) / 2}"))


def test_pools_are_stored_and_a_stopped_build_goes_on(file, monkeypatch):
    monkeypatch.setattr(perturbed, "PART_TOKENS", 2000)
    arm = "arms.odd={perturb: {code: keywords-nonsense}}"
    _, data = prepared(file, arm)
    (pool,) = data.perturbed["code", "keywords-nonsense"]
    texts = list(data.corpus.texts(pool))
    assert len(pool.shards) > 2
    assert not any("return" in text for text in texts)
    shutil.rmtree(pool.folder)
    monkeypatch.setattr(perturbed, "_write_part", lambda *_: pytest.fail("a part was made again"))
    assert list(data.corpus.texts(prepared(file, arm)[1].perturbed["code", "keywords-nonsense"][0])) == texts


@pytest.mark.parametrize("name", ["part-0/entries.bin", "part-0/part.json", "outcomes.json"])
def test_a_damaged_part_loses_no_document(file, tmp_path, name):
    def planned():
        study, data = prepared(file, BARE, f"data={tmp_path}")
        plan_study(study, data)
        return data.perturbed["code", "remove-comments"][0]

    whole = planned()
    path = whole.folder.parent / name
    path.write_bytes(bytes(64) + path.read_bytes()[64:])
    if name.startswith("part"):
        shutil.rmtree(whole.folder)
    with pytest.raises(UserError, match=name) as caught:
        planned()
    shutil.rmtree(re.search("delete (.*), and", str(caught.value))[1])
    assert planned().fingerprint == whole.fingerprint


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("{perturb: {cod: remove-comments}}", "unknown domain in perturb: 'cod'"),
        ("{perturb: {code: flowchart}}", "unknown rule in perturb: 'flowchart'"),
        ("{perturb: {code: remove-comments}, drop: [code]}", "no code tokens to perturb"),
        ("{perturb: {web: remove-comments}}", "changes no document of web"),
    ],
)
def test_an_arm_that_would_test_nothing_is_refused(file, arm, message):
    with pytest.raises(UserError, match=message):
        prepared(file, f"arms.bad={arm}")


def test_a_study_trains_on_it_and_reports(file):
    from moemix.launch.runner import run_study

    study = load_study(file, [BARE, "branch_at=0.5"])
    run_study(study)
    ledger = json.loads((study.out / "bare/seed-0/ledger.json").read_text())
    assert {name: line["tokens"] for name, line in ledger["domains"]["code"]["pools"].items()} == {
        "code": 480, "code/remove-comments": 480,
    }  # fmt: skip
    rows = json.loads((study.out / "results.json").read_text())["comparisons"]
    assert any(row["arm"] == "bare" and row["metric"] == "bpb/code" and row["delta"] for row in rows)
