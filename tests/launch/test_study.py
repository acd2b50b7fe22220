from pathlib import Path

import pytest
from moemix import launch
from moemix.common.errors import UserError
from moemix.launch.runs import find_run, study_runs
from moemix.launch.study import load_study

CONFIGS = Path(launch.__file__).parent / "configs"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "train.lrr: unknown setting; did you mean 'lr'"),
        ("arms.x.dorp=[code]", "did you mean 'drop'"),
        ("arms.x.drop=[cod]", "arms.x: .*unknown domain 'cod'"),
        ("domains.code.weight=-1", "domains.code.weight: should be greater than or equal to 0"),
        ("domains.code.weight=nan", "finite"),
        ("arms.x.drop=[code, prose, math]", "leaves no data"),
        ("arms.x={drop: [code], hold: [code]}", "'code' is under both"),
        ("arms.x.scaffold_share=0.5", "need a `scaffolds:` section"),
        ("arms={../x: {}}", "names a folder"),
        ("arms.FULL={}", "would share a folder"),
        ("arms={report.html: {}}", "is reserved"),
        ("train.tokens=100", "under one step"),
        ("train.tokens=2 million", "is not a count"),
        ("train.routing_warmup_steps=13", "only 12 steps"),
        ("seeds=[1, 1]", "given twice"),
        ("seeds=3", "seeds: expected a list"),
        ("seeds=0,1,2", "seeds: expected a list"),
        ("branch_at=0.01", "leaves a phase empty"),
        ("compare=[[full, nocode]]", "did you mean 'no_code'"),
        ("primary=[bpb/maths]", "did you mean 'bpb/math'"),
        ("model=tny", "did you mean 'tiny'"),
        ("models=[tiny]", "either model"),
    ],
)
def test_mistakes_are_named_before_any_work(small_study, override, message):
    with pytest.raises(UserError, match=message):
        load_study(small_study, [override])


def test_paths_start_from_the_file(small_study):
    assert load_study(small_study).out == small_study.parent / "out"


def test_a_budget_is_rounded_down_to_whole_steps(small_study):
    assert load_study(small_study, ["train.tokens=2k"]).train.steps == 7


def test_training_defaults_follow_the_preset(small_study):
    study = load_study(small_study, ["model=proxy", "model.experts=32", "train={tokens: 1B}"])
    assert (study.model.hidden, study.model.experts, study.train.seq_len) == (512, 32, 2048)


@pytest.mark.parametrize("typed", ["model=Tiny", "model={experts: 4}", "models=[{experts: 4}, proxy]"])
def test_they_follow_it_however_it_is_named(small_study, typed):
    study = load_study(small_study, ["model=", typed, "train={tokens: 1B}"])
    assert (study.train.seq_len, study.train.lr) == (256, 1e-3)
    assert list(study.models) in ([], ["tiny-experts4", "proxy"])


def test_a_missing_model_is_named_and_not_its_effects(small_study):
    with pytest.raises(UserError, match="give either model"):
        load_study(small_study, ["model=", "train={tokens: 50k}"])


def test_models_are_crossed_with_arms_and_seeds(small_study):
    study = load_study(small_study, ["model=", "models=[tiny, {preset: tiny, experts: 0}]", "seeds=[3, 4]"])
    folders = [str(run.folder.relative_to(study.out)) for run in study_runs(study)]
    assert len(set(folders)) == 8
    assert (folders[0], folders[-1]) == ("tiny/full/seed-3", "tiny-experts0/no_code/seed-4")
    with pytest.raises(UserError, match="unknown model"):
        find_run(study, model="proxy")


def test_a_sweep_adds_arms_after_the_baseline(small_study):
    study = load_study(small_study, ["sweep.weights.code=[0.1, 0.3]"])
    assert list(study.arms) == ["full", "no_code", "code-0.1", "code-0.3"]


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_study_is_valid(path):
    assert len(study_runs(load_study(path))) > 1


def test_the_papers_study_has_its_schedule():
    study = load_study(CONFIGS / "paper.yaml")
    assert (study.train.steps, study.train.lr_at(1000)) == (24_000, 2.5e-5)
    assert [model.experts for model in study.models.values()] == [16, 32, 0]


@pytest.mark.parametrize("key", ["out", "domains.code.source"])
def test_the_home_of_an_unknown_user_is_refused(small_study, key):
    with pytest.raises(UserError, match=f"argument {key}=.*~no-such-user is no user's home"):
        load_study(small_study, [f"{key}=~no-such-user/x"])
