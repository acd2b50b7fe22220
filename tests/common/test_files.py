import json
import os
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common import files
from moemix.common.arrays import save_array
from moemix.common.errors import UserError, reported_errors, require
from moemix.common.files import atomic, locked, read_json, refuse_occupied, write_json


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_json(tmp_path / "a.json", {"x": 1}, 1)
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "a.json") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert read_json(tmp_path / "a.json", 1) == {"x": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_folder_never_replaces_one_that_holds_something(tmp_path):
    write_json(tmp_path / "out/a.json", {}, 1)
    with pytest.raises(OSError, match="not empty"), atomic(tmp_path / "out") as scratch:
        scratch.mkdir()
    assert (tmp_path / "out/a.json").exists()


def test_a_lock_clears_what_a_killed_writer_left(tmp_path):
    (tmp_path / ".partial-1").mkdir()
    with locked(tmp_path):
        assert not (tmp_path / ".partial-1").exists()


def test_a_write_clears_what_a_killed_writer_of_its_name_left_on_this_machine(tmp_path, monkeypatch):
    program = """
import os, sys, pathlib, moemix.common.files as files
with files.atomic(pathlib.Path(sys.argv[1], "a")) as a, files.atomic(pathlib.Path(sys.argv[1], "b-a")) as b:
    a.mkdir(), (a / "half").touch(), b.touch()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -9
    left = set(tmp_path.iterdir())
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(files, "_machine", lambda: "0" * 8)
        write_json(tmp_path / "a", {}, 1)
    assert len(left) == 2 and left < set(tmp_path.iterdir())
    write_json(tmp_path / "a", {}, 1)
    assert [path.is_file() for path in left if path.exists()] == [True]
    write_json(tmp_path / "b-a", {}, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b-a"]


def test_a_living_writer_keeps_its_scratch(tmp_path):
    with atomic(tmp_path / "a") as scratch:
        scratch.write_text("first")
        files.write_text(tmp_path / "a", "second")
    assert (tmp_path / "a").read_text() == "first"


def test_an_output_that_is_an_input_under_another_name_is_refused(tmp_path):
    for name in ("in", "other"):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("in")
    files.refuse_overwrite([tmp_path / "in"], [tmp_path / "other", tmp_path / "new"])
    with pytest.raises(UserError, match="in: is both an input and an output"):
        files.refuse_overwrite([tmp_path / "in"], [tmp_path / "new", tmp_path / "link"])


def test_a_missing_extra_is_named_with_its_install_command():
    with pytest.raises(UserError, match=r"no_such_module.*pip install '\.\[eval\]'"):
        require("eval", "json", "no_such_module")


def test_a_full_disk_publishes_no_array_and_names_the_target(tmp_path, disk_full_at):
    array, path = np.arange(300).reshape(-1, 3)[:, :2], tmp_path / "out/a.npy"
    with pytest.raises(OSError) as caught, disk_full_at(1000), atomic(path.parent) as folder:
        folder.mkdir()
        with atomic(folder / path.name) as scratch:
            save_array(scratch, array)
    assert caught.value.filename == str(path.parent) and not list(tmp_path.iterdir())
    save_array(tmp_path / "a.npy", array)
    assert np.array_equal(np.load(tmp_path / "a.npy"), array)


def test_a_file_where_a_folder_is_needed_is_named(tmp_path, capsys):
    (tmp_path / "out").touch()
    with pytest.raises(SystemExit), reported_errors():
        write_json(tmp_path / "out/a.json", {}, 1)
    assert capsys.readouterr().err == f"moemix: {tmp_path}/out: is a file, and a folder is needed there\n"


def test_a_stored_file_that_lacks_a_key_is_named(tmp_path):
    write_json(tmp_path / "ledger.json", {}, 1)
    with pytest.raises(files.Unreadable, match=r"ledger\.json: is damaged: it lacks 'domains'"):
        read_json(tmp_path / "ledger.json", 1)["domains"]


def test_a_long_list_of_missing_modules_is_cut():
    with pytest.raises(UserError, match=r"needs no_a, no_b and 2 more\. .*\[parsers,llm\]"):
        require("parsers,llm", "no_a", "no_b", "no_c", "no_d")


def test_a_device_or_pipe_is_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe or device"):
        write_json(pipe, {}, 1)
    assert pipe.is_fifo()


def test_a_folder_is_written_through_a_link_but_never_under_the_user(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with monkeypatch.context() as inside, pytest.raises(UserError, match="current folder"):
        inside.chdir(tmp_path / "real")
        refuse_occupied(Path())
    with atomic(tmp_path / "link") as scratch:
        write_json(scratch / "a.json", {"a": 1}, 1)
    assert read_json(tmp_path / "real/a.json", 1) == {"a": 1}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.just("é"), inner),
    max_leaves=8,
)


@given(JSON)
def test_json_reads_back_however_an_editor_spaces_it(tmp_path_factory, value):
    write_json(path := tmp_path_factory.getbasetemp() / "spaced.json", {"value": value}, 1)
    text = json.dumps(json.loads(path.read_text()), indent="\t", ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_json(path, 1) == json.loads(json.dumps({"value": value}))


def test_no_flipped_bit_changes_what_json_is_read_as(tmp_path):
    write_json(path := tmp_path / "a.json", content := {"bits": [2.5, 10], "name": "web"}, 1)
    whole = path.read_bytes()
    for at, bit in product(range(len(whole)), range(8)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
        with suppress(UserError):
            assert read_json(path, 1) == content


def test_json_nested_without_end_is_unreadable(tmp_path):
    (tmp_path / "a.json").write_text("[" * 100_000)
    with pytest.raises(UserError, match=r"a\.json: cannot be read"):
        read_json(tmp_path / "a.json", 1)
