import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common import parts
from moemix.common.errors import UserError
from moemix.data_mix import inputs, tokenizer, tokenizing, vocabulary
from moemix.data_mix.pool import Pool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = "<|endoftext|>"


def test_documents_are_split_between_training_and_held_out_with_the_reference_ids(bench, reference):
    texts = bench.documents("a")
    corpus = bench.prepare({"a": bench.write("a.jsonl", [*texts, "", " \n"])})
    out, (pool,) = bench.held(corpus, "a"), corpus.pools["a"]
    assert 10 <= len(out) <= 35
    kept = [text for text in texts if text not in out]
    assert [pool.document(i).tolist() for i in range(len(pool))] == [
        [*reference[0].encode(text).ids, reference[0].token_to_id(EOS)] for text in kept
    ]
    assert corpus.byte_lengths(corpus.held_out["a"]).tolist() == [len(text.encode()) for text in out]


@pytest.fixture(scope="module")
def selected(module_bench):
    bench = module_bench
    corpus = bench.prepare(
        {name: bench.write(f"{name}.jsonl", bench.documents(name, 20, 3)) for name in "ab"}, share=0
    )
    choices = [(corpus.pools["b"][0], np.array([7, 2, 3])), (corpus.pools["a"][0], range(0, 20, 2))]
    pool = Pool.select("a/some", choices, bench.folder / "some")
    return pickle.loads(pickle.dumps(pool)), [source.document(i) for source, rows in choices for i in rows]


@given(st.data())
def test_a_window_is_a_slice_of_the_documents_in_a_row(selected, data):
    pool, chosen = selected
    start = data.draw(st.integers(0, pool.tokens - 1))
    length = data.draw(st.integers(1, pool.tokens - start))
    window, begins = pool.read(start, length)
    assert window.tolist() == np.concatenate(chosen)[start : start + length].tolist()
    offsets = np.cumsum([0, *map(len, chosen)]) - start
    assert begins.tolist() == [offset for offset in offsets if 0 <= offset < length]


def test_special_token_text_stays_text_in_one_document(bench):
    unigram = Tokenizer(models.Unigram([("</s>", 0.0), ("?", 0.0), *((c, -5.0) for c in "</s>ab")], 1))
    unigram.decoder = decoders.Fuse()
    unigram.save(str(bench.folder / "unigram.json"))
    for settings, text in (
        (None, f"a{EOS}b"),
        ({"train": 260}, f"a{EOS}b"),
        (str(bench.folder / "unigram.json"), "a</s>b"),
    ):
        corpus = bench.prepare({"a": bench.write("a.jsonl", [text])}, tokenizer=settings)
        assert bench.trained(corpus, "a") == [text]
        assert corpus.pools["a"][0].document(0).tolist().count(corpus.eos) == 1
        assert not corpus.held_out


def test_ids_above_65535_survive(bench):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)} | {EOS: 70_000}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.enable_truncation(2)
    words.save(file := str(bench.folder / "words.json"))
    corpus = bench.prepare({"a": bench.write("a.jsonl", ["w3 w65536 w69999"])}, tokenizer=file)
    assert corpus.pools["a"][0].document(0).tolist() == [3, 65536, 69999, 70_000]
    assert corpus.vocab_size == 70_001


def test_if_fastokens_disagrees_once_no_shard_of_its_making_is_used(bench, small_parts, monkeypatch):
    domains = {"a": bench.write("a.jsonl", bench.documents("a"))}
    right = bench.prepare(domains, "right")

    class Wrong:
        calls = 0

        def __init__(self, fast):
            self.fast = fast

        def encode_batch_flat(self, texts, **options):
            ids, bounds = self.fast.encode_batch_flat(texts, **options)
            ids, Wrong.calls = np.frombuffer(ids, "<u4").copy(), Wrong.calls + 1
            ids[slice(None) if Wrong.calls > 1 else 0] ^= 1  # at first, too rarely for the sample
            return ids.tobytes(), bounds

    def encoder_for(file):
        encoder = tokenizer.Encoder(file)
        encoder.fast = Wrong(encoder.fast)
        return encoder

    monkeypatch.setattr(tokenizing, "encoder_for", encoder_for)
    assert bench.fingerprints(bench.prepare(domains)) == bench.fingerprints(right)
    assert Wrong.calls == 2


def test_the_check_looks_at_the_stored_ids_of_long_documents(bench, reference):
    encoder, texts = tokenizer.Encoder(Path(bench.settings.source)), [" ".join(bench.documents("a"))]
    assert encoder.encode_fast(texts)[0].tolist() == reference[0].encode(texts[0]).ids
    fast = encoder.fast
    encoder.fast = Mock(
        wraps=fast, encode_batch_flat=lambda _, **o: fast.encode_batch_flat([texts[0][1:]], **o)
    )
    assert encoder.encode_fast(texts) is None


def test_the_result_depends_on_neither_format_nor_parts_nor_workers(bench, monkeypatch):
    texts = bench.documents("a")
    one = bench.fingerprints(bench.prepare({"a": bench.write("a.jsonl", texts)}, "one", tokens=500))
    monkeypatch.setattr(inputs, "PART_BYTES", 3000)
    many = bench.prepare({"a": bench.write("a.jsonl.zst", texts)}, workers=2, tokens=500)
    assert len(many.pools["a"][0].shards) > 4 and bench.fingerprints(many) == one
    pq.write_table(pa.table({"Content": texts}), bench.folder / "a.parquet", row_group_size=30)
    assert bench.fingerprints(bench.prepare({"a": "a.parquet"}, tokens=500)) == one


def test_held_out_is_capped_and_independent_of_order_and_tokenizer(bench):
    texts = bench.documents("a", 600)
    corpus = bench.prepare({"a": bench.write("a.jsonl", texts)}, tokens=1000)
    assert 800 < corpus.held_out["a"].tokens <= 1000
    assert len(bench.trained(corpus, "a")) + len(bench.held(corpus, "a")) == 600
    assert bench.held(
        bench.prepare({"a": bench.write("b.jsonl", texts[::-1])}, tokens=1000), "a"
    ) == bench.held(corpus, "a")
    other = bench.prepare({"a": "a.jsonl"}, tokenizer={"train": 300})
    assert bench.held(other, "a") == bench.held(bench.prepare({"a": "a.jsonl"}), "a")


def test_no_copy_of_a_held_out_document_is_trained_on_in_any_domain(bench):
    texts = bench.documents("a")
    copies = [{"text": f"{text}\n", "repo": n} for n, text in enumerate(texts)]
    domains = {
        "a": bench.write("a.jsonl", texts * 2),
        "b": {"source": bench.write("b.jsonl", copies), "group_field": "repo"},
    }
    corpus = bench.prepare(domains)
    assert len(set(bench.held(corpus, "a"))) == len(bench.held(corpus, "a")) > 5
    out = {text.strip() for domain in "ab" for text in bench.held(corpus, domain)}
    for domain in "ab":
        assert {text.strip() for text in bench.trained(corpus, domain)} == {
            text.strip() for text in texts
        } - out


def test_groups_are_held_out_whole_but_never_the_only_one(bench):
    rows = [{"text": text, "meta": {"repo": n % 40}} for n, text in enumerate(bench.documents("a", 400))]
    repo = {row["text"]: row["meta"]["repo"] for row in rows}
    corpus = bench.prepare(
        {"a": {"source": bench.write("a.jsonl", rows), "group_field": "meta.repo"}}, tokens=500
    )
    out = {repo[text] for text in bench.held(corpus, "a")}
    assert {repo[text] for text in bench.trained(corpus, "a")} == set(range(40)) - out
    lone = bench.write("b.jsonl", [row for row in rows if row["meta"]["repo"] == min(out)])
    corpus = bench.prepare({"a": {"source": lone, "group_field": "meta.repo"}})
    assert len(bench.trained(corpus, "a")) == 10 and not corpus.held_out
    with pytest.raises(UserError, match=r"a.jsonl:1: has no value for group_field 'repo'"):
        bench.prepare({"a": {"source": "a.jsonl", "group_field": "repo"}})


def test_a_trained_tokenizer_sees_no_held_out_text_and_ignores_weights(bench, monkeypatch):
    seen, train = [], vocabulary.train_tokenizer
    monkeypatch.setattr(vocabulary, "train_tokenizer", lambda s, texts: seen.extend(texts) or train(s, seen))
    texts = bench.documents("a")
    grouped = bench.write(
        "b.jsonl", [{"text": t, "g": n} for n, t in enumerate(texts[:100] + bench.documents("b"))]
    )
    domains = {"a": {"source": bench.write("a.jsonl", texts)}, "b": {"source": grouped, "group_field": "g"}}
    corpus = bench.prepare(domains, tokenizer={"train": 300})
    assert len(seen) > 300 and not set(seen) & {*bench.held(corpus, "a"), *bench.held(corpus, "b")}
    seen.clear()
    other = bench.prepare({"b": domains["b"] | {"weight": 9}, "a": domains["a"]}, "other", {"train": 300})
    assert other.tokenizer_fingerprint == corpus.tokenizer_fingerprint and corpus.vocab_size == 300


def test_only_what_changed_is_redone(bench):
    first = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))})
    shards, pools = bench.made("shards"), bench.made("pools")
    bench.prepare(
        {"a": {"source": "a.jsonl", "weight": 5}, "b": bench.write("b.jsonl", bench.documents("b"))}
    )
    assert shards.items() < bench.made("shards").items() and len(bench.made("shards")) == 2
    assert pools.items() < bench.made("pools").items() and len(bench.made("pools")) == 4
    bench.prepare({"a": "a.jsonl"}, share=0.2)
    assert len(bench.made("shards")) == 2

    path = bench.folder / "a.jsonl"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"alpha", b"omega"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = bench.prepare({"a": "a.jsonl"})
    assert "alpha" not in "".join(bench.trained(changed, "a"))
    assert bench.fingerprints(changed) != bench.fingerprints(first)
    shutil.rmtree(bench.folder / "data" / "shards")
    assert bench.fingerprints(bench.prepare({"a": "a.jsonl"})) == bench.fingerprints(changed)
    assert len(bench.made("shards")) == 1


def test_a_touched_or_copied_study_trains_and_tokenizes_nothing_again(bench, small_parts, monkeypatch):
    bench.write("study/a.jsonl", bench.documents("a"))
    (books := bench.folder / "study/books").mkdir()
    for number, text in enumerate(bench.documents("b", 60)):
        (books / f"{number}.txt").write_text(text)

    def prepared(top, out):
        domains = {"a": f"{top}/a.jsonl", "b": {"source": f"{top}/books", "group_field": "path"}}
        return bench.fingerprints(bench.prepare(domains, f"{top}/{out}", {"train": 300}))

    first = prepared("study", "data")
    shutil.copytree(bench.folder / "study", bench.folder / "copy")
    assert prepared("copy", "fresh") == first
    monkeypatch.setattr(vocabulary, "train_tokenizer", None)
    monkeypatch.setattr(tokenizing, "read_documents", None)
    (bench.folder / "study/a.jsonl").touch()
    assert prepared("study", "data") == prepared("copy", "data") == first


def test_hashing_a_large_source_is_announced_and_done_once(bench, monkeypatch, capfd):
    monkeypatch.setattr(inputs, "SLOW_TO_HASH", 100)
    bench.write("a.jsonl", bench.documents("a"))
    for notices in (1, 0):
        bench.prepare({"a": "a.jsonl"})
        assert capfd.readouterr().err.count("Hashing") == notices


def test_the_same_bytes_are_read_anew_as_another_format(bench):
    for name, expected in {"a.csv": ["one", "two"], "a.txt": ["text\none\ntwo\n"]}.items():
        (bench.folder / name).write_text("text\none\ntwo\n")
        assert bench.trained(bench.prepare({"a": name}, share=0), "a") == expected


def test_a_folder_swapped_for_one_with_the_same_sizes_and_times_is_a_change(bench, monkeypatch):
    stamp = parts.stamp
    for module in (parts, inputs):
        monkeypatch.setattr(module, "stamp", lambda path: stamp(path)._replace(modified=0, changed=0))
    for text in ("one", "two"):
        bench.write(f"{text}/a.jsonl", [text])
    for text in ("one", "two"):
        (bench.folder / text).rename(bench.folder / "set")
        assert bench.trained(bench.prepare({"a": "set"}, share=0), "a") == [text]
        (bench.folder / "set").rename(bench.folder / text)


@pytest.mark.parametrize(("reader", "settings"), [(tokenizing, None), (vocabulary, {"train": 300})])
def test_what_was_read_from_a_changing_file_is_not_kept(bench, monkeypatch, reader, settings):
    def changing(*given):
        bench.write("a.jsonl", bench.documents("other"))
        return inputs.read_documents(*given)

    bench.write("a.jsonl", bench.documents("a"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"a\.jsonl: changed while"):
        patch.setattr(reader, "read_documents", changing)
        bench.prepare({"a": "a.jsonl"}, tokenizer=settings)
    domains = {"a": bench.write("a.jsonl", bench.documents("a"))}
    assert bench.fingerprints(bench.prepare(domains, tokenizer=settings)) == bench.fingerprints(
        bench.prepare(domains, "clean", settings)
    )


def test_an_interrupted_run_keeps_its_finished_shards(bench, small_parts, monkeypatch):
    domains, calls, write_index = (
        {"a": bench.write("a.jsonl", bench.documents("a"))},
        [],
        tokenizing.write_index,
    )

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        write_index(*arguments)

    monkeypatch.setattr(tokenizing, "write_index", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bench.prepare(domains)
    assert len(bench.made("shards")) == 3
    (bench.folder / "data" / "shards" / ".partial-of-a-killed-worker").mkdir()
    corpus = bench.prepare(domains)
    assert len(calls) == len(bench.made("shards")) + 1
    assert bench.fingerprints(corpus) == bench.fingerprints(bench.prepare(domains, "clean"))


def test_processes_may_prepare_at_once(bench):
    script = (
        "import sys; from moemix.data_mix.prepare import *; from moemix.data_mix.sources import *\n"
        "from moemix.data_mix.tokenizer import TokenizerSettings as T\n"
        "corpus = prepare({'a': Domain(source='a.jsonl', weight=1)}, T(train=300), HeldOut(), 'data')\n"
        "print(corpus.pools['a'][0].fingerprint, sorted({'torch', 'datasets', 'megatron'} & {*sys.modules}))"
    )
    bench.write("a.jsonl", bench.documents("a", 3000))
    options = {"cwd": bench.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(3)]
    results, notes = zip(*(rank.communicate() for rank in ranks), strict=True)
    expected = bench.prepare({"a": "a.jsonl"}, tokenizer={"train": 300}).pools["a"][0].fingerprint
    assert results == (f"{expected} []\n",) * 3
    assert "".join(notes).count("Training a tokenizer") == 1


def test_open_pools_hold_no_files_open(bench):
    domains = {f"d{n}": bench.write(f"{n}.jsonl", bench.documents(f"d{n}", 2500, 1)) for n in range(8)}
    bench.prepare(domains)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    corpora = [bench.prepare(domains) for _ in range(3)]
    assert len(os.listdir("/dev/fd")) <= before + 1 < before + len(corpora[0].pools)  # noqa: PTH208


def test_max_tokens_reads_few_files_and_not_the_first_ones(bench, small_parts):
    for number in range(30):
        bench.write(f"many/{number:02}.jsonl", bench.documents(f"{number:02}", 15))
    corpus = bench.prepare({"a": {"source": "many", "max_tokens": 3000}}, share=0)
    assert 2900 < corpus.pools["a"][0].tokens <= 3000
    assert len(bench.made("shards")) < 12
    assert max(int(text[:2]) for text in bench.trained(corpus, "a")) > 15
    more = bench.prepare({"a": {"source": "many", "max_tokens": 6000}}, share=0)
    assert set(bench.trained(corpus, "a")) < set(bench.trained(more, "a"))
    assert bench.fingerprints(
        bench.prepare({"a": {"source": "many", "max_tokens": 3000}}, share=0)
    ) == bench.fingerprints(corpus)


def test_max_tokens_samples_all_over_a_lone_file(bench):
    corpus = bench.prepare(
        {"a": {"source": bench.write("a.jsonl", bench.documents("a", 1000)), "max_tokens": 5000}}
    )
    numbers = [int(text.split()[1]) for text in bench.trained(corpus, "a")]
    assert len(numbers) < 250 and 400 < np.mean(numbers) < 600


def test_memory_does_not_grow_with_the_corpus(bench):
    script = (
        "import sys, tracemalloc; from moemix.data_mix import inputs; inputs.PART_BYTES = 2**20\n"
        "from moemix.data_mix.prepare import *; from moemix.data_mix.sources import *\n"
        "from moemix.data_mix.tokenizer import TokenizerSettings as T\n"
        "for name in ('1', '2', '12'):\n"
        "    tracemalloc.start(); domains = {'a': Domain(source=name + '.jsonl', weight=1)}\n"
        "    prepare(domains, T(source=sys.argv[1]), HeldOut(tokens=100), 'data', 1)\n"
        "    print(tracemalloc.get_traced_memory()[1]); tracemalloc.stop()"
    )
    texts = bench.documents("a", 1500, 300)
    for copies in (1, 2, 12):
        bench.write(f"{copies}.jsonl", [f"{n} {text}" for n in range(copies) for text in texts])
    peaks = subprocess.check_output([sys.executable, "-c", script, bench.settings.source], cwd=bench.folder)
    _, small, large = map(int, peaks.split())
    assert large < 1.3 * small
