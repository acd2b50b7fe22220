import json
import shutil

import numpy as np
import pytest
from moemix.common.errors import UserError
from moemix.common.files import read_json, write_json
from moemix.launch.contrasts import study_contrasts
from moemix.launch.plan import plan_study, prepare_study
from moemix.launch.report import loss_curves, write_report
from moemix.launch.routing import analyse_routing
from moemix.launch.runner import run_study
from moemix.launch.study import load_study


def contrasts(path, *overrides):
    study = load_study(path, overrides)
    found = study_contrasts(study, plan_study(study, prepare_study(study))["arms"])
    return {(contrast.arm, contrast.baseline): contrast for contrast in found}


def report(path, *overrides):
    study = load_study(path, overrides)
    page = write_report(study, prepare_study(study))
    return json.loads(page.with_name("results.json").read_text()), page.read_text()


def test_primary_domains_are_those_that_an_arm_names_and_changes(small_study):
    found = contrasts(
        small_study,
        "arms.held={drop: [code], hold: [math]}",
        "arms.reshuffled={reshuffle: 1}",
        "compare=[[no_code, held], [no_code, full]]",
    )

    assert {pair: list(contrast.primary) for pair, contrast in found.items()} == {
        ("no_code", "full"): ["bpb/code"],
        ("held", "full"): ["bpb/code"],
        ("reshuffled", "full"): [],
        ("no_code", "held"): ["bpb/math"],
    }
    assert [contrast.null for contrast in found.values()] == [False, False, True, False]
    assert found["held", "full"].facts == {
        "shrank": {"code": 1536},
        "grew": {"prose": 1536},
        "unequal_repetition": {},
    }


def test_unequal_repetition_is_flagged_and_a_null_arm_is_never_primary(small_study):
    found = contrasts(small_study, "train.tokens=70k", "arms.reshuffled={reshuffle: 1}", "primary=[bpb/math]")
    own, other = found["no_code", "full"].facts["unequal_repetition"]["prose"]

    assert own > 1
    assert own == pytest.approx(2 * other, rel=0.01)
    assert set(found["no_code", "full"].primary) == {"bpb/code", "bpb/math"}
    assert not found["reshuffled", "full"].primary


def test_a_study_is_reported_as_it_stands(small_study, capsys):
    study = load_study(small_study, ["seeds=[0, 1]"])
    run_study(study)
    results = json.loads((study.out / "results.json").read_text())
    run = study.out / "no_code" / "seed-1"
    routing = json.loads((run / "routing.json").read_text())

    assert "bpb/code" in capsys.readouterr().out
    assert [warning.split(".")[0] for warning in results["warnings"]] == [
        "Two seeds give very wide intervals"
    ]
    assert all(row["low"] < row["delta"] < row["high"] for row in results["comparisons"])
    assert all(row["consumed"] == [row["planned"]] for row in results["budgets"])
    assert "reshuffle: 1" in (study.out / "report.html").read_text()
    assert (
        np.sum([own["counts"] for own in routing["domains"].values()], axis=(0, 2)).tolist()
        == [2 * routing["tokens"]] * 2
    )
    assert (run / "routing.png").read_bytes().startswith(b"\x89PNG")

    written = (run / "routing.png").stat().st_mtime_ns
    assert len(analyse_routing(study, prepare_study(study))) == 4
    assert (run / "routing.png").stat().st_mtime_ns == written

    choices = (run / "routing.npz").read_bytes()
    (run / "routing.npz").write_bytes(choices[:-200])
    analyse_routing(study, prepare_study(study))
    assert (run / "routing.npz").stat().st_size == len(choices)

    shutil.rmtree(run / "scores")
    results, page = report(small_study, "seeds=[0, 1, 2]")
    assert "missing: full/seed-2, no_code/seed-2" in page
    assert "no_code/seed-1, lack current scores" in page
    assert {(*row["seeds"], row["verdict"]) for row in results["comparisons"]} == {(0, "inconclusive")}

    for change, cause in (("train.lr=1e-4", "train.lr was"), ("seeds=[7]", "is left as it was")):
        with pytest.raises(UserError, match=cause):
            report(small_study, change)
    assert (study.out / "report.html").read_text() == page

    write_json(run / "routing.json", {}, 1)
    assert "lack current routing" in report(small_study, "seeds=[0, 1]")[1]
    write_json(run / "ledger.json", {}, 1)
    with pytest.raises(UserError, match=r"ledger\.json: is damaged"):
        report(small_study, "seeds=[0, 1]")


def test_only_other_tokens_than_planned_are_warned_of(small_study):
    run_study(study := load_study(small_study))
    path = study.out / "full/seed-0/ledger.json"
    ledger = read_json(path, 1)
    ledger["domains"]["gone"] = {"tokens": 0, "pools": {}}
    write_json(path, ledger, 1)
    assert "did not consume" not in report(small_study)[1]
    ledger["domains"]["gone"]["tokens"] = 64
    write_json(path, ledger, 1)
    assert "did not consume" in report(small_study)[1]
    path.write_text(path.read_text().replace("3072", "3073"))
    with pytest.raises(UserError, match=r"was edited .* `moemix study` makes it again"):
        report(small_study)
    run_study(study)
    assert "did not consume" not in report(small_study)[1]


def test_a_study_with_nothing_trained_is_reported(small_study):
    for _ in range(2):
        assert {row["state"] for row in report(small_study)[0]["runs"]} == {"missing"}


def test_a_dense_model_has_no_routing(small_study):
    study = load_study(small_study, ["model.experts=0"])
    page = run_study(study).read_text()

    assert "Verdicts" in page
    assert 'id="routing"' not in page
    assert not list(study.out.rglob("routing.*"))


@pytest.mark.parametrize(
    "end", [b"", b'{"step": 10, "lo', b"\0\xff\n", b"[]\n", b'{"step": 10, "loss": "x"}\n']
)
def test_a_damaged_log_is_named_and_not_drawn(tmp_path, capsys, end):
    lines = b"".join(b'{"step": %d, "loss": %d}\n' % (step, step) for step in range(1, 10))
    (tmp_path / "metrics.jsonl").write_bytes(lines + b'{"step": 10, "loss": 10}\n')
    assert loss_curves(tmp_path, 10, 2, {"all": "loss"})["all"].tolist() == [[6, 3], [16, 8]]

    (tmp_path / "metrics.jsonl").write_bytes(lines + end)
    assert loss_curves(tmp_path, 10, 2, {"all": "loss"}) == {}
    assert "metrics.jsonl: is damaged" in capsys.readouterr().err


def test_routing_names_the_change_that_made_a_run_stale(small_study):
    run_study(load_study(small_study, ["arms={full: {}}"]))
    changed = load_study(small_study, ["train.lr=1e-4"])
    with pytest.raises(UserError, match=r"other settings[\s\S]*lr"):
        analyse_routing(changed, prepare_study(changed))
