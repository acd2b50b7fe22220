"""Runs and checkpoints that were damaged, edited or made by someone else."""

import json
import pickle
import zlib

import pytest
import torch
from moemix.common.errors import UserError
from moemix.common.files import digest, read_json, write_json
from moemix.launch.training import make_engine
from moemix.train.checkpoints import Checkpoint
from moemix.train.weights import load_model
from moemix.train.world import ALONE
from safetensors.torch import load_file, save

LAST, RANK = "checkpoints/step-00000012", "rank-00000.safetensors"


@pytest.fixture
def run(run_of):
    return run_of().train()


def edit(path, **changes):
    """With a new CRC, as a stranger could."""
    write_json(path, read_json(path, 1) | changes, 1)


def replace_tensors(run, content):
    (run.folder / LAST / RANK).write_bytes(content)
    edit(run.folder / LAST / "checkpoint.json", files={RANK: zlib.crc32(content)})


def test_a_manifest_names_only_its_own_files_and_step(run):
    manifest = run.folder / LAST / "checkpoint.json"
    whole, outside = manifest.read_text(), run.folder / "checkpoints/step-00000008" / RANK
    checksum = zlib.crc32(outside.read_bytes())
    for changes in (
        {"files": {str(outside): checksum}},
        {"files": {f"../step-00000008/{RANK}": checksum}},
        {"files": [RANK]},
        {"files": {}},
        {"step": 8},
        {"step": None},
        {"samples": {"code": -1}},
        {"samples": {"code": 10**400}},
        {"folder": "/"},
    ):
        edit(manifest, **changes)
        with pytest.raises(UserError, match=r"checkpoint\.json: is not this checkpoint's manifest"):
            load_model(run.folder)
        manifest.write_text(whole)


def test_tensors_of_another_kind_or_size_are_refused(run):
    tensors = {name: tensor.clone() for name, tensor in load_file(run.folder / LAST / RANK).items()}
    norm = tensors["model/norm"]
    engine = make_engine(run.study, run.run, load_model(run.folder).vocab_size, ALONE)
    for other, message in (
        (norm.int(), "holds model/norm as I32"),
        (norm.view(2, -1), r"holds model/norm as F32 \[2, 16\]"),
        (norm[1:], "lacks values of model/norm"),
        (norm.repeat(2), "has too many values of model/norm"),
    ):
        replace_tensors(run, save(tensors | {"model/norm": other}))
        with pytest.raises(UserError, match=message):
            load_model(run.folder)
        with pytest.raises(UserError, match=message):
            engine.load(Checkpoint.open(run.folder / LAST))


def test_a_pickle_is_never_opened(run, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (tmp_path / "opened", "w")

    for content in (pickle.dumps(Marker()), b"", (2**60).to_bytes(8, "little") + b"{}"):
        replace_tensors(run, content)
        with pytest.raises(UserError, match=f"{RANK}: is not a safetensors file"):
            load_model(run.folder)
    assert not (tmp_path / "opened").exists()


def test_a_record_cannot_ask_for_more_than_its_checkpoint_holds(run, monkeypatch):
    settings = json.loads((run.folder / "run.json").read_text())["settings"]
    monkeypatch.setattr(torch, "empty", None)
    for changes, message in (
        ({"vocab_size": 10**12}, "values for 64,000,0"),
        ({"vocab_size": -1}, "describes no model"),
        ({"model": {"layers": "many"}}, "describes no model"),
    ):
        edit(run.folder / "run.json", settings=settings | changes, identity=digest(settings | changes))
        with pytest.raises(UserError, match=message):
            load_model(run.folder)


def test_a_damaged_record_is_refused_and_the_run_is_kept(run):
    path, before = run.folder / "run.json", run.outcome()
    whole = path.read_text()
    settings = json.loads(whole)["settings"]
    for damage in (
        lambda: path.write_text(whole[:99]),
        lambda: path.write_text(whole.replace('"finished"', '"unfinished"')),
        path.unlink,
        lambda: edit(path, state="done"),
        lambda: edit(path, engines=3),
        lambda: edit(path, settings=settings | {"model": settings["model"] | {"top_k": 1}}),
    ):
        damage()
        for use in (run.train, lambda: load_model(run.folder)):
            with pytest.raises(UserError, match=r"run\.json: .* Restore this file"):
                use()
        path.write_text(whole)
    assert run.train().outcome() == before
