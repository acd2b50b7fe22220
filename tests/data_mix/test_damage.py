import json
import os
import re
import shutil

import numpy as np
import pytest
from moemix.common.errors import UserError
from moemix.data_mix.pool import Pool


def test_a_full_disk_publishes_no_pool(bench, disk_full_at):
    (pool,) = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))}).pools["a"]
    with pytest.raises(OSError, match="subset"), disk_full_at(1000):
        Pool.select("a/subset", [(pool, np.arange(60))], bench.folder / "subset")
    assert not (bench.folder / "subset").exists()


def retyped(content):
    return json.dumps({key: [key] if key != "version" else 1 for key in json.loads(content)}).encode()


DAMAGE = {
    "cut off": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "noise": lambda content: np.random.default_rng(0).bytes(len(content)),
    "retyped": retyped,
}
FILES = ("offsets.bin", "entries.bin", "tokens.bin", "pool.json", "about.json", "tokenizer.json")


@pytest.mark.parametrize(
    ("name", "damage"), [(n, d) for n in FILES for d in DAMAGE if d != "retyped" or n.endswith(".json")]
)
def test_a_damaged_file_is_refused_on_opening_and_the_advice_mends_it(bench, name, damage):
    domains = {"a": bench.write("a.jsonl", texts := bench.documents("a"))}
    bench.prepare(domains, share=0)
    (path,) = (bench.folder / "data").rglob(name)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(UserError, match=f"{name}: is cut off or damaged") as caught:
        bench.prepare(domains, share=0)
    shutil.rmtree(re.search("delete (.*), and", str(caught.value))[1])
    assert bench.trained(bench.prepare(domains, share=0), "a") == texts


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_manifest_is_made_again(bench, damage):
    domains = {"a": bench.write("a.jsonl", bench.documents("a"))}
    whole = bench.fingerprints(bench.prepare(domains))
    (path,) = (bench.folder / "data/corpora").iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert bench.fingerprints(bench.prepare(domains)) == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"continuing_subword_prefix": "#" * 9}, "cannot be read"),
        ({"vocab": {"a": 2**23}, "merges": []}, "up to"),
    ],
)
def test_a_tokenizer_that_would_crash_or_stall_its_library_is_refused(bench, reference, change, message):
    content = json.loads(reference[0].to_str())
    content["model"] |= change
    (file := bench.folder / "bad.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"bad.json: .*{message}"):
        bench.prepare({"a": bench.write("a.jsonl", ["one"])}, tokenizer=str(file))


def test_each_shard_is_checked_on_opening_and_again_as_it_is_read(bench, small_parts, monkeypatch):
    monkeypatch.setattr("moemix.data_mix.pool.MAPPED_SHARDS", 3)
    (pool,) = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a", 900))}, share=0).pools["a"]
    for path, _ in pool.shards:
        whole = path.read_bytes()
        os.truncate(path, len(whole) - 1)
        for use in (lambda: Pool(pool.folder), lambda: pool.read(0, pool.tokens)):
            with pytest.raises(UserError, match=f"{path}: is cut off"):
                use()
        path.write_bytes(whole)
    assert bench.trained(bench.prepare({"a": "a.jsonl"}, share=0), "a") == bench.documents("a", 900)
