import json
import os
import re
import shutil
import zlib
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.data_mix.pool import ENTRY, HUGE_DOCUMENT, LONG_DOCUMENT, Pool, token_hashes
from xxhash import xxh3_64_intdigest


def follow_advice(error):
    shutil.rmtree(re.search("delete (.*), and", str(error))[1])


def test_a_full_disk_publishes_no_pool(bench, disk_full_at):
    (pool,) = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))}).pools["a"]
    with pytest.raises(OSError, match="subset"), disk_full_at(1000):
        Pool.select("a/subset", [(pool, np.arange(60))], bench.folder / "subset")
    assert not (bench.folder / "subset").exists()


def retyped(content):
    """With the right CRC, as from a stranger."""
    fields = {key: [key] for key in json.loads(content) if key not in ("version", "crc")}
    return json.dumps({"version": 1, "crc": zlib.crc32(json.dumps(fields).encode()), **fields}).encode()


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
    follow_advice(caught.value)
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


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


@contextmanager
def flipped(path, bit):
    flip(path, bit)
    try:
        yield
    finally:
        flip(path, bit)


@pytest.fixture(scope="module")
def sound(module_bench):
    domains = {"a": module_bench.write("a.jsonl", module_bench.documents("a", 200))}
    (pool,) = module_bench.prepare(domains, share=0).pools["a"]
    return pool, pool.read(0, pool.tokens)[0]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["tokens.bin", "entries.bin", "offsets.bin"]), st.booleans())
def test_no_flipped_bit_changes_the_tokens_that_are_read(sound, data, name, by_document):
    pool, stream = sound
    path = pool.shards[0][0] if name == "tokens.bin" else pool.folder / name
    bit = data.draw(st.randoms(use_true_random=True)).randrange(8 * path.stat().st_size)
    with flipped(path, bit), suppress(UserError):
        pool = Pool(pool.folder)
        if by_document:
            parts = [pool.document(index) for index in range(len(pool))]
        else:
            parts = [pool.read(at, min(97, pool.tokens - at))[0] for at in range(0, pool.tokens, 97)]
        assert np.array_equal(np.concatenate(parts), stream)


@pytest.mark.parametrize("byte", [b"\0", b"\x7f"])
def test_offsets_that_are_overwritten_in_a_run_give_no_window_of_eos(bench, byte):
    (pool,) = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))}, share=0).pools["a"]
    path = pool.folder / "offsets.bin"
    path.write_bytes(byte * path.stat().st_size)
    with pytest.raises(UserError, match=r"offsets\.bin: is cut off or damaged"):
        pool.read(5, 20)


@pytest.mark.parametrize("name", ["tokens.bin", "entries.bin", "offsets.bin"])
def test_a_read_names_the_file_that_changed_and_the_advice_mends_it(bench, name):
    domains = {"a": bench.write("a.jsonl", texts := bench.documents("a"))}
    (pool,) = bench.prepare(domains, share=0).pools["a"]
    second = int(pool.lengths()[0])
    (path,) = (bench.folder / "data").rglob(name)
    flip(path, 8 * {"tokens.bin": 2 * second, "entries.bin": 2 * ENTRY.itemsize - 1, "offsets.bin": 16}[name])
    (pool,) = bench.prepare(domains, share=0).pools["a"]
    with pytest.raises(UserError, match=f"{name}: is cut off or damaged") as caught:
        pool.read(second + 1, 1)
    follow_advice(caught.value)
    assert bench.trained(bench.prepare(domains, share=0), "a") == texts


@pytest.mark.parametrize("field", ENTRY.names)
def test_a_changed_entry_reaches_no_score_and_no_other_pool(bench, field):
    corpus = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))}, share=0)
    (source,) = corpus.pools["a"]
    folder = Pool.select("a/copy", [(source, range(len(source)))], bench.folder / "made/copy").folder
    flip(folder / "entries.bin", 8 * (ENTRY.itemsize + ENTRY.fields[field][1]))
    pool = Pool(folder, made_with=folder.parent)
    for use in (
        pool.lengths,
        pool.megatron_prefixes,
        lambda: corpus.byte_lengths(pool),
        lambda: Pool.select("a/some", [(pool, [1])], bench.folder / "some"),
    ):
        with pytest.raises(UserError, match=f"entries.bin: is cut off or damaged; delete {folder.parent},"):
            use()


def test_a_shards_changed_rows_reach_no_new_pool(bench):
    domains = {"a": bench.write("a.jsonl", bench.documents("a"))}
    bench.prepare(domains, share=0)
    (path,) = (bench.folder / "data").rglob("documents.bin")
    flip(path, 8 * ENTRY.fields["bytes"][1])
    with pytest.raises(UserError, match=r"documents\.bin: is cut off or damaged"):
        bench.prepare(domains)


def test_a_long_document_is_hashed_once_and_a_huge_one_only_when_read_whole(tmp_path, monkeypatch):
    lengths = np.array([9, LONG_DOCUMENT + 1, HUGE_DOCUMENT + 1])
    stream, entries = np.random.default_rng(0).integers(2**16, size=lengths.sum()), np.zeros(3, ENTRY)
    entries["length"] = entries["stored"] = lengths
    entries["start"] = starts = lengths.cumsum() - lengths
    entries["hash"] = token_hashes(stream, starts, starts + lengths - 1)
    stream.astype(np.uint16).tofile(file := tmp_path / "tokens.bin")
    Pool.write("a", 0, [(file, "uint16")], [entries], tmp_path / "pool")
    monkeypatch.setattr("moemix.data_mix.pool.CHECKED_DOCUMENTS", 0)
    pool, hashed = Pool(tmp_path / "pool"), Mock(wraps=xxh3_64_intdigest)
    monkeypatch.setattr("moemix.data_mix.pool.xxh3_64_intdigest", hashed)
    for start in [*(starts + 1), *(starts + 5)]:
        assert pool.read(start, 3)[0].tolist() == stream[start : start + 3].tolist()
    pool.document(2)
    assert [len(call.args[0]) + 1 for call in hashed.call_args_list] == lengths[[0, 1, 0, 2]].tolist()
