import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from moemix.common.errors import UserError
from moemix.common.files import remove
from moemix.common.records import read_records, write_records
from moemix.launch import scaffolds
from moemix.launch.commands.scaffold import app
from moemix.launch.contrasts import study_contrasts
from moemix.launch.plan import plan_study, prepare_study
from moemix.launch.study import load_study
from moemix.scaffold_classifier import training
from typer.testing import CliRunner

STUDY = """
out: runs
tokenizer: {train: 300}
domains:
  web: {source: web.jsonl, weight: 0.3}
  code: {source: code.jsonl, weight: 0.2}
  math: {sources: {worked: worked.jsonl, told: told.jsonl}, weight: 0.5}
scaffolds: {positive: [code], negative: [web], top: 0.2}
model: tiny
max_epochs: 20
train: {tokens: 32k, seq_len: 16, batch_size: 10}
arms:
  natural: {}
  none: {scaffold_share: 0}
  half: {scaffold_share: 0.5}
  control: {scaffold_share: 0.5, scaffold_control: true}
"""
WORDS = ("river", "market", "letter", "morning", "people", "garden", "window", "story")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("study"), random.Random(0)

    def formulas(end, count):
        return "".join(
            "{0} = ({0} + {1}){2}\n".format(draw.choice("xyz"), draw.randrange(999), end)
            for _ in range(count)
        )

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    for name, count, text in (
        ("web", 100, lambda: words(40)),
        ("code", 100, lambda: formulas(";", 8)),
        ("worked", 50, lambda: formulas("", draw.randint(3, 6))),
        ("told", 150, lambda: words(draw.randint(8, 60))),
    ):
        write_records(folder / f"{name}.jsonl", [{"text": text()} for _ in range(count)])
    (folder / "study.yaml").write_text(STUDY)
    prepare_study(load_study(folder / "study.yaml"), workers=1)
    return folder / "study.yaml"


def planned(file, *overrides):
    study = load_study(file, overrides)
    data = prepare_study(study, workers=1)
    return {arm: line["domains"]["math"] for arm, line in plan_study(study, data)["arms"].items()}, data


def command(*arguments):
    result = CliRunner().invoke(app, ["scaffold", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_pools_divide_the_domain_and_the_scaffolds_are_the_worked_documents(file):
    _, data = planned(file)
    texts = {pool.name: list(data.corpus.texts(pool)) for pool in data.pools["math"]}
    whole = [text for pool in data.corpus.pools["math"] for text in data.corpus.texts(pool)]
    assert sorted(text for part in texts.values() for text in part) == sorted(whole)
    assert len(texts["math/scaffolds"]) == len(texts["math/ordinary-matched"]) == round(0.2 * len(whole))
    assert all("=" in text for text in texts["math/scaffolds"])


def test_shares_divide_an_unchanged_budget_and_the_control_repeats_equally(file):
    math, data = planned(file)
    assert {line["tokens"] for line in math.values()} == {16_000}
    picked = {arm: line["pools"]["math/scaffolds"] for arm, line in math.items()}
    assert (picked["none"]["tokens"], picked["half"]["tokens"]) == (0, 8000)
    natural = data.pools["math"][0].tokens / sum(pool.tokens for pool in data.pools["math"])
    assert picked["natural"]["tokens"] == pytest.approx(16_000 * natural, abs=16)
    half, control = math["half"]["pools"], math["control"]["pools"]
    assert control["math/ordinary-matched"]["tokens"] == 8000
    assert half["math/scaffolds"]["epochs"] > 2
    for own, stand_in in (
        ("scaffolds", "ordinary-matched"),
        ("ordinary-matched", "scaffolds"),
        ("ordinary",) * 2,
    ):
        assert control[f"math/{stand_in}"]["epochs"] == pytest.approx(half[f"math/{own}"]["epochs"], rel=0.03)


@pytest.mark.parametrize("overrides", [(), ("branch_at=0.2",)])
def test_repetition_is_flagged_against_the_baseline_but_not_against_the_control(file, overrides):
    study = load_study(file, ["compare=[[half, control]]", *overrides])
    contrasts = study_contrasts(study, plan_study(study, prepare_study(study))["arms"])
    flagged = {(one.arm, one.baseline): one.facts["unequal_repetition"] for one in contrasts}
    assert "math/scaffolds" in flagged["half", "natural"]
    assert "math/ordinary-matched" in flagged["control", "natural"]
    assert flagged["half", "control"] == {}


@pytest.mark.parametrize("overrides", [(), ("branch_at=0.5",)])
def test_other_domains_keep_their_positions_and_samples(file, overrides):
    _, data = planned(file, *overrides)
    reference = data.mixture("natural", 3).batch(0, 2000)
    others = reference.domains != 1
    for arm in ("none", "half", "control"):
        batch = data.mixture(arm, 3).batch(0, 2000)
        np.testing.assert_array_equal(batch.domains, reference.domains)
        np.testing.assert_array_equal(batch.tokens[others], reference.tokens[others])
        assert (batch.tokens != reference.tokens).any()


def test_another_threshold_neither_tokenizes_nor_trains_nor_scores(file):
    def stored():
        files = (path for path in (file.parent / "runs").rglob("*.*") if path.name != ".lock")
        return {path: path.stat().st_mtime_ns for path in files if "/pools-" not in str(path)}

    before = stored()
    assert {"model.bin", ".npz"} <= {name for path in before for name in (path.name, path.suffix)}
    _, top = planned(file, "scaffolds.top=0.1", "arms.half.scaffold_share=0.3")
    _, tau = planned(file, "scaffolds.top=", "scaffolds.tau=0.5", "arms={natural: {}}")
    assert len(top.pools["math"][0]) == round(0.1 * sum(map(len, top.pools["math"])))
    assert len(tau.pools["math"][0]) == len(tau.corpus.pools["math"][1])
    assert stored() == before


def test_a_prepared_study_needs_no_heavy_import(file):
    program = (
        "import sys; from moemix.launch.plan import *; from moemix.launch.study import load_study; "
        f"prepare_study(load_study({str(file)!r})); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"fasttext", "torch", "matplotlib", "scipy"} & set(loaded)


def test_the_classifier_never_sees_held_out_documents(file, monkeypatch):
    train, seen = training.train_classifier, []

    def watched(positive, negative, *others):
        seen.extend([set(positive), set(negative)])
        return train(*seen, *others)

    monkeypatch.setattr(training, "train_classifier", watched)
    corpus = planned(file, "scaffolds.seed=1")[1].corpus
    for texts, domain in zip(seen, ("code", "web"), strict=True):
        assert texts == set(corpus.texts(corpus.pools[domain][0]))
        assert len(corpus.held_out[domain]) and not texts & set(corpus.texts(corpus.held_out[domain]))


def test_scores_in_many_parts_give_the_same_pools(file, tmp_path, monkeypatch):
    expected = [pool.fingerprint for pool in planned(file)[1].pools["math"]]
    corpus, study = planned(file)[1].corpus, load_study(file, [f"data={tmp_path / 'data'}"])
    monkeypatch.setattr(scaffolds, "PART_TOKENS", 1000)
    monkeypatch.setattr("moemix.common.workers.cores", lambda: 1)
    assert [pool.fingerprint for pool in scaffolds.scaffold_pools(study, corpus)] == expected
    assert len(list(tmp_path.rglob("*.npz"))) > 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["scaffolds.top=0.7"], "too few ordinary documents match"),
        (["arms.control.scaffold_share="], "needs the scaffold_share"),
        (["scaffolds.top=", "scaffolds.tau=1"], "scaffolds in math: tau 1 picks none"),
        (["scaffolds.tau=0.5"], "either top"),
        (["scaffolds.classifier=c"], "leave out negative, positive"),
        (["scaffolds.negative=[math]"], "named twice"),
        ([f"domains.math.sources.{name}.weight=1" for name in ("worked", "told")], "cannot have weights"),
    ],
)
def test_bad_settings_are_refused(file, overrides, message):
    with pytest.raises(UserError, match=message):
        planned(file, *overrides)


def test_the_commands_and_a_study_that_is_given_their_classifier(file, tmp_path):
    here, made = file.parent, tmp_path / "classifier"
    # With its classes the wrong way round, it must pick the prose.
    printed = command(
        "train", "--positive", here / "web.jsonl", here / "told.jsonl",
        f"--negative={here / 'code.jsonl'}", here / "worked.jsonl", "--out", made, "--samples", "0.14k",
    )  # fmt: skip
    assert "trained on 94 of each class" in printed
    command(
        "score", made, here / "web.jsonl", here / "code.jsonl", "--out", tmp_path / "s.jsonl", "--workers", 1
    )
    scores = [record.fields["score"] for record in read_records(tmp_path / "s.jsonl")]
    assert min(scores[:100]) > max(scores[100:])
    page = tmp_path / "audit.html"
    assert "20 of 100" in command("audit", made, here / "web.jsonl", "--top", 0.2, "--out", page)

    given = [f"scaffolds={{classifier: {made}, top: 0.2}}", "arms={natural: {}}"]
    _, data = planned(file, *given)
    picked = data.pools["math"][0]
    assert not any("=" in text for text in data.corpus.texts(picked))
    assert f"{len(picked)} of " in command("audit", file, *given, "--out", page)
    assert "math/told" in page.read_text()


def with_a_flipped_score(content):
    at = content.index(b"\n", content.index(b"NUMPY")) + 1
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:140], with_a_flipped_score])
def test_damaged_scores_are_named(file, tmp_path, damage):
    copy = shutil.copytree(file.parent, tmp_path / "copy") / file.name
    planned(copy)
    for stored in load_study(copy).data_folder.glob("scaffolds/scores-*/*.npz"):
        stored.write_bytes(damage(stored.read_bytes()))
    with pytest.raises(UserError, match=r"\.npz: is cut off or damaged; delete"):
        planned(copy, "scaffolds.top=0.123")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("pools-*/ordinary", None),
        ("pools-*/scaffolds", None),
        ("pools-*/ordinary-matched", None),
        ("classifier-*/model.bin", None),
        ("classifier-*/model.bin", 1000),
        ("classifier-*/classifier.json", None),
        ("classifier-*/classifier.json", 50),
    ],
)
def test_what_is_lost_is_refused_with_advice_that_mends_it(file, tmp_path, name, kept):
    copy = shutil.copytree(file.parent, tmp_path / "copy") / file.name
    expected, folder = planned(copy)[0], load_study(copy).data_folder / "scaffolds"
    for path in folder.glob(name):
        remove(path) if kept is None else path.write_bytes(path.read_bytes()[:kept])
    if name.startswith("classifier"):  # which is read only to score
        for path in (*folder.glob("pools-*"), *folder.glob("scores-*")):
            remove(path)
    with pytest.raises(UserError, match="; delete ") as refusal:
        planned(copy)
    shutil.rmtree(re.search(r"; delete (\S+),", str(refusal.value))[1])
    assert planned(copy)[0] == expected
