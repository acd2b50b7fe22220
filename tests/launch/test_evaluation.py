import csv
import json

import pytest
from moemix.common.errors import UserError
from moemix.common.records import write_records
from moemix.eval.scores import Scores
from moemix.launch import evaluation
from moemix.launch.cli import app
from moemix.launch.eval_command import with_options
from moemix.launch.evaluation import check_tasks, evaluate_study, run_scores
from moemix.launch.plan import prepare_study
from moemix.launch.runs import find_run
from moemix.launch.study import load_study
from moemix.launch.training import train_run
from typer.testing import CliRunner

SUMS = [{"problem": f"{n}+1", "solution": rf"\boxed{{{n + 1}}}", "level": f"={n % 2}"} for n in range(6)]


def moemix(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def trained(small_study):
    """A study with one of its two runs finished, and a task named as a domain is."""
    write_records(small_study.with_name("math.jsonl"), SUMS)
    small_study.write_text(small_study.read_text() + "eval: {tasks: [math], folder: .}\n")
    study = load_study(small_study)
    train_run(study, find_run(study))
    return small_study


def test_scores_are_kept_while_current_and_never_reused_after_a_change(trained, monkeypatch):
    study = load_study(trained)
    data, run = prepare_study(study), find_run(study)

    def metrics(of=study):
        return {
            name: value for scores in run_scores(of, data, run) for name, value in scores.metrics().items()
        }

    assert metrics() == {}
    evaluate_study(study, data)
    first = metrics()
    assert set(first) == {"bpb/code", "bpb/prose", "bpb/math", "math/bpb"}
    assert run_scores(study, data, find_run(study, "no_code")) == []
    assert metrics(load_study(trained, ["train.lr=1e-4"])) == {}
    with monkeypatch.context() as patch:
        patch.delattr(evaluation, "load_run_model")
        evaluate_study(study, data)

    path = next(run.folder.glob("scores/*/task-math-*"))
    whole = json.loads(path.read_text())
    for damage in ({"bits": [1.0]}, {"bits": [None] * 6}, {"groups": ["a"]}, {"ids": 3}, {"bytes": "gone"}):
        path.write_text(
            json.dumps({key: value for key, value in (whole | damage).items() if value != "gone"})
        )
        assert set(first) - set(metrics()) == {"math/bpb"}
    evaluate_study(study, data)
    assert metrics() == first

    write_records(trained.with_name("math.jsonl"), SUMS[:-1])
    assert set(first) - set(metrics()) == {"math/bpb"}
    evaluate_study(study, data)
    assert metrics()["math/bpb"] != first["math/bpb"]


def test_eval_follows_training_and_agrees_with_the_export(trained, tmp_path):
    assert "math/bpb" in moemix("eval", trained, "--all-steps").stdout
    assert not list(tmp_path.rglob("scores.csv"))  # which no later change to the study would bring up to date
    moemix("eval", trained, "--all-steps", "--out", tmp_path / "table")
    with (tmp_path / "table/scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    curve = {int(row["step"]): float(row["value"]) for row in rows if row["metric"] == "bpb/code"}
    assert list(curve) == [8, 12] and curve[12] < curve[8]
    task = {
        row["group"]: float(row["value"])
        for row in rows
        if (row["metric"], row["step"]) == ("math/bpb", "12")
    }
    assert set(task) == {"", "'=0", "'=1"}

    moemix("export", trained, "--out", tmp_path / "hf")
    for _ in ("made", "made again"):
        moemix("eval", tmp_path / "hf", "--task", f"math={tmp_path}/math.jsonl", "--out", tmp_path / "scores")
        [path] = tmp_path.glob("scores/task-math-*.json")
        assert Scores.load(str(path)).metrics() == {"math/bpb": pytest.approx(task[""], rel=1e-4)}
        path.write_text("{")

    with pytest.raises(UserError, match="other settings"):
        moemix("eval", trained, "train.lr=1e-4")
    with pytest.raises(UserError, match="has checkpoints of steps"):
        moemix("eval", trained, "--step", 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((), "nothing to score"), (("--task", "gsm"), "did you mean 'gsm8k'"), (("--seed", 4), "no seed 4")],
)
def test_eval_says_what_is_wrong(small_study, arguments, cause):
    with pytest.raises(UserError, match=cause):
        moemix("eval", small_study, *arguments)


def test_a_group_or_a_dimension_may_be_primary_and_an_unknown_one_is_refused(small_study):
    write_records(small_study.with_name("math.jsonl"), SUMS)

    def check(metric):
        check_tasks(
            load_study(
                small_study,
                ["eval.tasks=[math]", f"eval.folder={small_study.parent}", f"primary=['{metric}']"],
            )
        )

    check("math[=1]/bpb")
    check("dimension[mathematics]/bpb")
    for metric, cause in {
        "math[=2]/bpb": "no group '=2'",
        "math[=1]/accuracy": "unknown metric",
        "dimension[programming]/bpb": "unknown metric",
    }.items():
        with pytest.raises(UserError, match=cause):
            check(metric)


def test_grade_prints_the_share_that_is_correct(tmp_path):
    write_records(tmp_path / "in.jsonl", [{"answer": "29", "response": text} for text in ("$29.00", "28")])
    assert "1 of 2" in moemix("grade", "gsm8k", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl").stdout


def test_a_task_named_on_the_command_line_keeps_the_studys_settings(small_study):
    listed = load_study(small_study, ["eval.tasks=[piqa, {name: gsm8k, shots: 1}]"]).eval
    chosen = with_options(listed, ["gsm8k", "math"], limit=3, generate=False)
    assert ([(task.name, task.shots) for task in chosen.tasks], chosen.limit) == (
        [("gsm8k", 1), ("math", 4)],
        3,
    )
    assert with_options(listed, ["gsm8k=org/other"]).tasks[0].shots == 1
    with pytest.raises(UserError, match=r"^--task: unknown task 'gsm9k'"):
        with_options(listed, ["gsm9k"])


def test_a_blend_has_no_step(small_study, tmp_path):
    result = moemix("export", small_study, "--blend", "--step", 4, "--out", tmp_path / "blend.txt")
    assert result.exit_code == 2 and "the same at every step" in result.output
    assert not (tmp_path / "blend.txt").exists()


def test_a_trunk_is_scored_at_its_own_last_step(small_study):
    study = load_study(small_study, ["branch_at=0.5"])
    train_run(study, find_run(study, "_trunk"))
    printed = moemix("eval", small_study, "branch_at=0.5", "--arm", "_trunk").stdout
    assert printed.splitlines()[-1].split()[:2] == ["_trunk/seed-0", "6"]


def test_the_table_never_replaces_a_tasks_file(small_study, tmp_path):
    (tmp_path / "scores.csv").write_text("question,answer\n1+1,2\n")
    with pytest.raises(UserError, match="both an input and an output"):
        moemix("eval", small_study, "--task", f"gsm8k={tmp_path}/scores.csv", "--out", tmp_path)
