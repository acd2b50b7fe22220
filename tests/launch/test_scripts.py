import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from moemix import launch

SCRIPTS = Path(launch.__file__).parent


@pytest.fixture
def shell(tmp_path):
    """Runs a script with this environment's commands, and before them, those in `bin`."""
    (tmp_path / "bin").mkdir()
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(script, *arguments, **variables):
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(command, env=os.environ | variables | {"PATH": path}, check=True, timeout=200)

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
    shell("torchrun.sh", study, "--arm", "no_code", "--seed", "1", *smaller, PROCESSES="2")
    run = tmp_path / "results/no_code/seed-1"
    assert json.loads((run / "ledger.json").read_text())["tokens"] == 5 * 4096
    assert len(list(run.glob("checkpoints/*/rank-*"))) == 2


def test_slurm_gets_trunks_then_runs_then_the_report(shell, small_study, tmp_path):
    stand_in(tmp_path, "sbatch", f'echo "$MOEMIX_RUNS" >> {tmp_path}/runs; wc -l < {tmp_path}/calls')
    shell("slurm.sh", small_study, "branch_at=0.5", "seeds=[0, 1, 2]", NODES="4")
    trunks, runs, report = (tmp_path / "calls").read_text().splitlines()
    assert "--array 1-3 --nodes 4" in trunks and "dependency" not in trunks
    assert "--dependency afterany:1 --array 1-6" in runs
    listed = [f"--arm {arm} --seed {seed}" for arm in ("_trunk", "full", "no_code") for seed in range(3)]
    assert (tmp_path / "runs").read_text().strip().splitlines() == listed
    assert (
        "afterany:2" in report
        and f"moemix report '{small_study}' 'branch_at=0.5' 'seeds=[0, 1, 2]'" in report
    )


def test_an_array_task_trains_its_run_and_requeues_after_saving(shell, small_study, tmp_path):
    waits = f"trap 'echo saved >> {tmp_path}/calls; exit 143' TERM; echo $$ > {tmp_path}/pid"
    stand_in(
        tmp_path, "srun", f"{waits}; sleep 0.5; kill -USR1 $PPID; for _ in {{1..99}}; do sleep 0.1; done"
    )
    stand_in(tmp_path, "scancel", f"kill $(cat {tmp_path}/pid)")
    stand_in(tmp_path, "scontrol", "echo localhost")
    job = {
        "JOB_ID": "7",
        "ARRAY_JOB_ID": "7",
        "ARRAY_TASK_ID": "3",
        "JOB_NUM_NODES": "1",
        "JOB_NODELIST": "x",
        "CPUS_ON_NODE": "2",
    }
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    submitted = "--arm full --seed 5\n--arm full --seed 6\n--arm no_code --seed 5\n--arm no_code --seed 6"
    shell(
        "run.sbatch",
        small_study,
        "seeds=[5, 6]",
        MOEMIX_SCRIPTS="/scripts",
        MOEMIX_RUNS=submitted,
        **variables,
    )
    _, started, *ending = (tmp_path / "calls").read_text().splitlines()
    assert started.endswith(f"/scripts/torchrun.sh {small_study} seeds=[5, 6] --arm no_code --seed 5")
    assert ending == ["scancel --signal=TERM 7_3", "saved", "scontrol requeue 7_3"]
