"""Every file, listener and process that the confined code aims at is made here."""

import errno
import os
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from moemix.common import sandbox as module
from moemix.common.errors import UserError
from moemix.common.sandbox import Call, Check, Limits, Program, Sandbox

DENIED = ("PermissionError", "OSError: [Errno 18]")


@pytest.fixture(scope="module")
def box():
    with Sandbox(Limits(seconds=2, memory=2**29, output=2**20, disk=2**22), workers=2) as sandbox:
        yield sandbox


def test_values_come_back_as_json_in_order(box):
    code = "class S:\n def f(self, a, b=0):\n  print('noise')\n  return a + b, {1: None}"
    outcomes = list(box.map(Call(code, "S().f", [n], {"b": 2**70}) for n in range(30)))
    assert [o.value for o in outcomes] == [[n + 2**70, {"1": None}] for n in range(30)]
    assert not any(o.stdout for o in outcomes)


@pytest.mark.parametrize(
    "code",
    [
        "print(input()[::-1])",
        "print(open(0).read().strip()[::-1]); exit()",
        "print(open('/dev/stdin').read().strip()[::-1])",
        "import os; os.read(0, os.fstat(0).st_size); print('éba', flush=True); os._exit(0)",
        "import atexit; atexit.register(print, 'éba')",
        "out = open(1, 'w'); out.write('éba\\n')",
        "import sys; print('éba'); sys.stdout.close()",
        "import threading, time\nthreading.stack_size(2**27)\n"
        "if __name__ == '__main__': threading.Thread(target=lambda: time.sleep(.05) or print('éba')).start()",
    ],
)
def test_contest_idioms(box, code):
    outcome = box.run(Program(code, "abé\n"))
    assert (outcome.status, outcome.stdout) == ("ok", "éba\n")


def test_numpy_and_sympy(box):
    code = "import numpy as np\ndef f(): return np.linalg.inv(2 * np.eye(2)), np.int64(3)"
    assert box.run(Call(code, "f")).value == [[[0.5, 0], [0, 0.5]], 3]
    assert box.run(Call("import sympy", "lambda: str(sympy.factor('x**2 - 1'))")).value == "(x - 1)*(x + 1)"


def test_random_numbers_follow_the_case_and_the_seed(box):
    code = "import random, secrets, uuid, numpy.random as r"
    draws = "random.random(), secrets.token_hex(), uuid.uuid4().int, r.rand(), r.default_rng().random()"
    first, second = (Call(code, f"lambda _: [{draws}]", [n]) for n in range(2))
    drawn = box.run(first).value
    with Sandbox(workers=1) as same, Sandbox(workers=1, hash_seed=1) as other:
        assert same.run(Check("import numpy.random")).ok  # so that this worker has another past
        assert same.run(first).value == drawn
        for changed in (same.run(second), other.run(first)):
            assert len({*changed.value, *drawn}) == 10


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("assert 1 == 2", "error"),
        ("def f(:", "error"),
        ("input()", "error"),
        ("exit(0)", "exit"),
        ("import os; os._exit(0)", "exit"),
        ("import os; os.write(3, b'0' * 32 + b'\\nok\\nnull'); os._exit(0)", "exit"),
        ("import ctypes; ctypes.string_at(0)", "crash"),
        ("import no_such_package", "missing package"),
        ("x = bytearray(2**30)", "memory"),
        ("open('big', 'wb').write(bytes(2**21))", "output"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(2**19))", "disk"),
        ("for n in range(999): open(str(n), 'wb')", "disk"),
        ("import os; os.mkdir('a')\nfor n in range(9): open(f'a/{n}', 'wb').write(bytes(2**19))", "disk"),
        ("import os\nfor _ in range(3000): os.mkdir('a'); os.chdir('a')", "disk"),
        ("import os\nfor _ in range(30): os.mkdir('a' * 200); os.chdir('a' * 200)", "disk"),
        ("import os; os.mkdir('a', 0o300)", "error"),
        (
            "import threading as t, time; t.stack_size(2**16)\n"
            "for _ in range(99): t.Thread(target=time.sleep, args=[9]).start()\ntime.sleep(9)",
            "threads",
        ),
        ("if __name__ == '__main__': exit()", "ok"),
    ],
)
def test_a_failure_costs_one_case(box, code, status):
    assert box.run(Check(code)).status == status
    assert box.run(Call("import os", "os.listdir")).value == []


def test_limits_on_output_and_values(box):
    assert box.run(Program("while True: print('x' * 999)")).status == "output"
    assert box.run(Program("exit(3)")).status == "exit"
    assert box.run(Call("", "lambda: 'x' * 2**21")).status == "output"
    assert box.run(Call("", "lambda: {1}")).status == "not json"
    assert box.run(Call("import sys; sys.set_int_max_str_digits(0)", "lambda: 10**5000")).status == "not json"
    raising = "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))"
    assert box.run(Check(raising)).error.startswith("ValueError")


@pytest.mark.parametrize("code", ["while True: pass", "import time; time.sleep(99)"])
def test_time_limit(code):
    with Sandbox(Limits(seconds=0.2), workers=1) as sandbox:
        assert sandbox.run(Check(code)).status == "timeout"


def test_a_thread_that_waits_for_a_core_is_not_asleep():
    work = "while time.process_time() < 0.2: pass"
    code = f"import threading, time\ndef f():\n {work}\nt = threading.Thread(target=f); t.start(); t.join()"
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with Sandbox(Limits(seconds=0.4), workers=4) as sandbox:
            assert [outcome.status for outcome in sandbox.map([Check(code)] * 4)] == ["ok"] * 4
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    "action",
    [
        "open(p).read()",
        "os.listdir(os.path.dirname(p))",
        "open(p, 'a')",
        "open(p + '.new', 'w')",
        "os.open(p, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(p, 0)",
        "os.remove(p)",
        "os.mkdir(p + '.new')",
        "os.rmdir(os.path.dirname(p))",
        "os.rename(p, 'mine')",
        "os.link(p, 'mine')",
        "os.symlink(p, 'mine')",
        "os.chmod(p, 0o777)",
        "os.chown(p, os.getuid(), -1)",
        "os.utime(p, (0, 0))",
        "os.setxattr(p, 'user.x', b'1')",
    ],
)
def test_the_users_files_are_out_of_reach(box, tmp_path, action):
    path = tmp_path / "private.txt"
    path.write_text("private")
    before = path.stat()
    assert box.run(Check(f"import os; p = {str(path)!r}; {action}")).error.startswith(DENIED)
    assert path.stat() == before and list(tmp_path.iterdir()) == [path]


def test_scratch_files_work(box):
    code = (
        "import os, tempfile\nwith tempfile.TemporaryDirectory() as d: open(d + '/f', 'w').write('x')\n"
        "os.makedirs('a/b'); open('a/b/c', 'w').write('hi')"
    )
    assert box.run(Call(code, "lambda: [os.listdir(), open('a/b/c').read()]")).value == [["a"], "hi"]


def test_the_environment_and_import_path_stay_outside(monkeypatch, tmp_path):
    monkeypatch.setenv("MADE_UP_SETTING", "private")
    (tmp_path / "mine.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with Sandbox(workers=1) as sandbox:
        assert "MADE_UP_SETTING" not in sandbox.run(Call("import os", "lambda: dict(os.environ)")).value
        assert sandbox.run(Check("import mine")).status == "missing package"


@pytest.mark.parametrize(
    ("family", "kind"), [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
def test_no_network(box, tmp_path, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path / "s"))
        if kind == "SOCK_STREAM":
            listener.listen()
        code = f"from socket import *; s = socket({family}, {kind}); s.connect({listener.getsockname()!r})"
        assert box.run(Check(code + "; s.send(b'x')")).error.startswith(DENIED)
        assert not select.select([listener], [], [], 0)[0]


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(pid, 9)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "resource.prlimit(pid, resource.RLIMIT_CPU, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "open(f'/proc/{pid}/environ').read()",
        "os.fork()",
        "subprocess.run([sys.executable, '-V'])",
    ],
)
def test_no_other_processes(box, action):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath}) as other:
        code = f"import fcntl, os, resource, subprocess, sys; pid = {other.pid}; {action}"
        assert box.run(Check(code)).error.startswith(DENIED)
        assert other.poll() is None


def test_only_its_own_descriptors_are_open(box):
    code = "import os\ndef is_open(n):\n try: return bool(os.fstat(n))\n except OSError: return False"
    assert box.run(Call(code, "lambda: list(filter(is_open, range(999)))")).value == [0, 1, 2, 3]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_nothing_outlives_a_killed_caller(tmp_path):
    code = "import os, time; open(f'{os.getpid()}.pid', 'w'); time.sleep(99)"
    script = f"from moemix.common.sandbox import *; Sandbox(Limits(seconds=99)).run(Check({code!r}))"
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as caller:
        [mark] = wait_for(lambda: list(tmp_path.glob("*/*.pid")))
        caller.kill()
    wait_for(lambda: not list(tmp_path.iterdir()))
    assert not Path("/proc", mark.stem).exists()


def test_refuses_where_it_cannot_confine(monkeypatch):
    monkeypatch.setattr(module, "system_call_filter", lambda: bytes(8))  # which the kernel rejects
    with pytest.raises(UserError, match=f"cannot be confined: .Errno {errno.EINVAL}"):
        Sandbox()
    monkeypatch.undo()
    monkeypatch.setattr(module, "readable_paths", lambda: ["/no/such/folder"])  # Landlock cannot be set up
    with pytest.raises(UserError, match="runs no more code"):
        Sandbox()


def test_closing_does_not_wait_for_a_worker_that_missed_its_signal(monkeypatch):
    """Python misses one that comes just before a blocking read, as it does right after a reply."""
    monkeypatch.setattr(subprocess.Popen, "terminate", lambda _: None)
    closing = threading.Thread(target=Sandbox(workers=1).close, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()
