"""What differs on a network file system."""

import shutil
from pathlib import Path

import pytest
from moemix.common import parts
from moemix.common.cache import work_folder
from moemix.common.errors import UserError


def test_another_node_may_number_inodes_its_own_way(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}')
    (part,), stamp = parts.split_files([tmp_path / "a.jsonl"]), parts.stamp
    monkeypatch.setattr(parts, "stamp", lambda path: stamp(path)._replace(inode=1))
    assert [record.text() for record in part.records()] == ["a"]
    (tmp_path / "a.jsonl").write_text('{"text": "b"}')
    with pytest.raises(UserError, match="changed while"):
        list(part.records())


def test_a_work_folder_is_removed_only_once_its_lock_is_closed(tmp_path, monkeypatch):
    """There a file that is deleted while open stays under a hidden name, and its folder cannot go."""
    rmtree = shutil.rmtree

    def checked(folder, **options):
        assert not [file for file in Path("/proc/self/fd").iterdir() if folder in file.resolve().parents]
        rmtree(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", checked)
    with work_folder(tmp_path / "out") as work:
        (work / "piece").touch()
    with pytest.raises(UserError, match="its own"), work_folder(tmp_path / "out"):
        raise UserError("its own error")
    assert not list(tmp_path.iterdir())
