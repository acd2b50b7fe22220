import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from moemix import launch
from moemix.launch.runner import run_study
from moemix.launch.study import load_study

SCRIPTS = Path(launch.__file__).parent


@pytest.fixture
def shell(tmp_path):
    """Runs a script with this environment's commands, and before them, those in `bin`."""
    (tmp_path / "bin").mkdir()
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(script, *arguments, **variables):
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(command, env=os.environ | variables | {"PATH": path}, timeout=200)

    return run


def stand_in(tmp_path, name, body=""):
    script = tmp_path / "bin" / name
    script.write_text(f'#!/usr/bin/env bash\necho "{name} $*" >> {tmp_path}/calls\n{body}\n')
    script.chmod(0o755)


def test_the_torchrun_script_trains_the_demo_study(shell, small_corpus, tmp_path):
    study = shutil.copy(SCRIPTS / "configs/demo.yaml", tmp_path)
    (tmp_path / "corpus").mkdir()
    for name, source in {"code": "code", "math": "math", "prose": "prose", "code_nl": "prose"}.items():
        shutil.copy(small_corpus / f"{source}.jsonl", tmp_path / f"corpus/{name}.jsonl")
    smaller = "tokenizer.train=300", "train.tokens=21k", "train.device=cpu"
    shell("torchrun.sh", study, "--arm", "no_code", "--seed", "1", *smaller, PROCESSES="2").check_returncode()
    run = tmp_path / "results/no_code/seed-1"
    assert json.loads((run / "ledger.json").read_text())["tokens"] == 5 * 4096
    assert len(list(run.glob("checkpoints/*/rank-*"))) == 2


def test_slurm_gets_trunks_then_runs_then_the_report(shell, small_study, tmp_path, capfd):
    stand_in(tmp_path, "sbatch", f'echo "$MOEMIX_RUNS" >> {tmp_path}/runs; wc -l < {tmp_path}/calls')
    shell("slurm.sh", small_study, "branch_at=0.5", "seeds=[0, 1, 2]", NODES="4").check_returncode()
    trunks, runs, report = (tmp_path / "calls").read_text().splitlines()
    assert "--array 1-3 --nodes 4" in trunks and "dependency" not in trunks
    assert "--dependency afterany:1 --array 1-6" in runs
    listed = [f"--arm {arm} --seed {seed}" for arm in ("_trunk", "full", "no_code") for seed in range(3)]
    assert (tmp_path / "runs").read_text().strip().splitlines() == listed
    assert (
        "afterany:2" in report
        and f"moemix report '{small_study}' 'branch_at=0.5' 'seeds=[0, 1, 2]'" in report
    )
    assert capfd.readouterr().out.endswith("scancel 3 2 1\n")


def test_slurm_gets_no_run_that_is_finished(shell, small_study, tmp_path, capfd):
    """Not even one whose checkpoints were freed, which `moemix train` would train again."""
    run_study(study := load_study(small_study, ["branch_at=0.5"]))
    for folder in study.out.glob("*/seed-0/checkpoints"):
        shutil.rmtree(folder)
    stand_in(tmp_path, "sbatch", f'echo "$MOEMIX_RUNS" >> {tmp_path}/runs; echo 1')
    assert shell("slurm.sh", small_study, "branch_at=0.5", "train.lr=1e-5").returncode == 2
    assert "train.lr was" in capfd.readouterr().err and not (tmp_path / "calls").exists()
    shell("slurm.sh", small_study, "branch_at=0.5", "seeds=[0, 1]").check_returncode()
    listed = [f"--arm {arm} --seed 1" for arm in ("_trunk", "full", "no_code")]
    assert (tmp_path / "runs").read_text().strip().splitlines() == listed


def test_slurm_gets_nothing_of_a_study_with_too_little_data(shell, small_study, tmp_path, capfd):
    stand_in(tmp_path, "sbatch", "echo 1")
    assert shell("slurm.sh", small_study, "train.tokens=10M").returncode == 2
    assert "max_epochs" in capfd.readouterr().err and not (tmp_path / "calls").exists()


@pytest.fixture
def array_task(shell, tmp_path):
    """Runs task 7_3, whose step does `work`. Returns its exit status, and the calls that start or stop it."""

    def run(work, seconds=3000, preempted="N/A", busy=False):
        saves = f"trap 'echo saved >> {tmp_path}/calls; exit 1' TERM; echo $$ > {tmp_path}/pid"
        times_out = '[[ -e "$0.tried" ]] || { touch "$0.tried"; exit 1; }; ' * busy
        stand_in(tmp_path, "srun", f"{saves}; sleep 0.5; {work}")
        stand_in(tmp_path, "moemix", f"grep -x saved {tmp_path}/calls | wc -l")
        stand_in(tmp_path, "scancel", f"{times_out}kill $(cat {tmp_path}/pid)")
        stand_in(tmp_path, "scontrol", f"[[ $1 == show ]] && exec echo localhost; {times_out}true")
        stand_in(tmp_path, "squeue", f'{times_out}[[ $SQUEUE_STATES ]] || printf "%-20s\\n" {preempted}')
        job = {"JOB_ID": 7, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 3, "JOB_NUM_NODES": 1, "CPUS_ON_NODE": 2}
        variables = {f"SLURM_{name}": str(value) for name, value in (job | {"JOB_NODELIST": "x"}).items()}
        runs = "\n".join(f"--arm {arm} --seed {seed}" for arm in ("full", "no_code") for seed in (5, 6))
        variables |= {"MOEMIX_SCRIPTS": "/scripts", "MOEMIX_RUNS": runs, "SQUEUE_STATES": "PENDING"}
        variables["SECONDS"] = str(seconds)  # bash counts on from it
        status = shell("run.sbatch", "s.yaml", "seeds=[5, 6]", **variables).returncode
        calls = (tmp_path / "calls").read_text().splitlines()
        return status, [call for call in calls if not call.startswith(("squeue", "scontrol show", "moemix"))]

    return run


WARNED = "kill -USR1 $PPID; for _ in {1..300}; do sleep 0.1; done"
STOP, REQUEUE, AT_NOON = "scancel --signal=TERM 7_3", "scontrol requeue 7_3", "2027-01-02T12:00:00"


@pytest.mark.parametrize(("seconds", "preempted"), [(540, "N/A"), (0, AT_NOON)])
def test_an_array_task_trains_its_run_and_requeues_after_saving(array_task, seconds, preempted):
    _, (started, *ending) = array_task(WARNED, seconds, preempted)
    assert started.endswith("/scripts/torchrun.sh s.yaml seeds=[5, 6] --arm no_code --seed 5")
    assert ending == [STOP, "saved", REQUEUE]


@pytest.mark.parametrize(("preempted", "expected"), [("N/A", (1, [STOP])), (AT_NOON, (0, [STOP, REQUEUE]))])
def test_a_task_that_saved_nothing_requeues_only_if_it_was_preempted(array_task, preempted, expected):
    status, (_, *ending) = array_task(f"trap 'exit 1' TERM; {WARNED}", preempted=preempted)
    assert (status, ending) == expected


def test_a_busy_controller_is_asked_again(array_task):
    _, (_, *ending) = array_task(WARNED, 0, AT_NOON, busy=True)
    assert ending == [STOP, STOP, "saved", REQUEUE, REQUEUE]


@pytest.mark.parametrize("code", [0, 3])
def test_under_a_short_limit_a_task_trains_on(array_task, code):
    status, (_, *ending) = array_task(f"kill -USR1 $PPID; sleep 1; exit {code}", seconds=0)
    assert (status, ending) == (code, [])


@pytest.mark.parametrize(
    ("work", "preempted", "expected"),
    [
        ("kill $$", AT_NOON, (1, ["saved", REQUEUE])),
        ("exit 0", AT_NOON, (0, [])),  # finished within its grace time
        ("kill $PPID $$", AT_NOON, (143, ["saved"])),  # Slurm ends the job, and decides
        ("kill $PPID; sleep 0.5; kill -USR1 $PPID; sleep 0.5; kill $$", "N/A", (143, ["saved"])),
        ("exit 3", "N/A", (3, [])),
    ],
)
def test_a_task_that_ends_early_requeues_only_if_it_was_preempted(array_task, work, preempted, expected):
    status, (_, *ending) = array_task(work, preempted=preempted)
    assert (status, ending) == expected
