import os
import subprocess
import sys


def moemix(*arguments, **environment):
    command = [sys.executable, "-m", "moemix.launch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_a_name_that_the_locale_lacks_is_printed_escaped(small_study):
    done = moemix("runs", small_study, "arms={größe: {}}", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stdout) == (0, "--arm gr\\xf6\\xdfe --seed 0\n")


def test_a_loop_of_links_is_a_users_error(small_study, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    done = moemix("plan", small_study, "domains.code.source=loop")
    assert done.returncode == 2 and "loop" in done.stderr and "Traceback" not in done.stderr


def test_ctrl_c_during_the_imports_ends_quietly(tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = moemix("--help", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stderr) == (130, "")


def test_a_run_has_saved_what_its_trunk_has_until_it_saves_itself(small_study):
    def saved(*arguments):
        return int(moemix("saved", small_study, "--arm", "no_code", *arguments).stdout)

    out = small_study.with_name("out")
    for folder in ("_trunk/seed-0/checkpoints/step-00000002", "full/seed-0/checkpoints/step-00000009"):
        (out / folder).mkdir(parents=True)
    assert (saved(), saved("branch_at=0.5")) == (0, 2)
    for step in (3, 4):
        (out / f"no_code/seed-0/checkpoints/step-{step:08d}").mkdir(parents=True)
    assert saved("branch_at=0.5") == 4
