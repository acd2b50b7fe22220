import gzip
import json
import os
import socket

import numpy as np
import pytest
from moemix.common.errors import UserError
from moemix.data_mix import executors, inputs
from moemix.data_mix.executors import ExecutorSettings
from moemix.data_mix.sources import Domain
from moemix.data_mix.tokenizer import TokenizerSettings, train_tokenizer

EOS = "<|endoftext|>"


def test_nested_sources_are_pools_that_share_a_held_out_set(bench):
    bench.write("x.jsonl", [{"story": text} for text in bench.documents("x")])
    bench.write("y.jsonl", bench.documents("y"))
    sources = {"y": {"source": "y.jsonl", "text_field": "text"}, "x": "x.jsonl"}
    corpus = bench.prepare({"a": {"sources": sources, "text_field": "story"}})
    assert [(pool.name, pool.domain) for pool in corpus.pools["a"]] == [("a/x", "a"), ("a/y", "a")]
    assert {text[0] for text in bench.held(corpus, "a")} == {"x", "y"}
    assert sorted(bench.trained(corpus, "a") + bench.held(corpus, "a")) == sorted(
        bench.documents("x") + bench.documents("y")
    )


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({}, "either `source` or `sources`"),
        ({"source": "a.jsonl", "split": "train"}, "split does not apply to local files"),
        ({"source": "a.idx", "text_field": "text"}, "does not apply to Megatron"),
        ({"sources": {"x": {"source": "x", "weight": 1}, "y": "y"}}, "all of its sources or to none"),
        ({"source": "s3://bucket/a"}, "is not a file"),
    ],
)
def test_bad_settings(domain, message):
    with pytest.raises(ValueError, match=message):
        Domain.model_validate({"weight": 1} | domain)


def test_bad_sources_are_named(bench, small_parts):
    (bench.folder / "cut.jsonl.gz").write_bytes(gzip.compress(b'{"text": "some words"}\n' * 900 + b'{"text'))
    faults = {
        "corpus/absent.jsonl": "absent.jsonl: no such file",
        bench.write("blank.jsonl", [" "]): "blank.jsonl: holds no text",
        ".": "holds the study's own output",
        "cut.jsonl.gz": "cut.jsonl.gz:901: not valid JSON",
    }
    for source, message in faults.items():
        with pytest.raises(UserError, match=message):
            bench.prepare({"a": source})
    with pytest.raises(UserError, match=r"cannot be read as a tokenizer\.json"):
        bench.prepare({"a": "blank.jsonl"}, tokenizer=str(bench.folder / "blank.jsonl"))


def test_megatron_reads_our_shards_without_the_held_out_documents(bench, small_parts):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    corpus = bench.prepare({"a": bench.write("a.jsonl", bench.documents("a"))})
    (pool,) = corpus.pools["a"]
    prefixes = pool.megatron_prefixes()
    views = [indexed.IndexedDataset(str(prefix)) for prefix in prefixes]
    read = [view.get(index).tolist() for view in views for index in range(len(view))]
    assert read == [pool.document(index).tolist() for index in range(len(pool))]
    assert [view.sequence_lengths.sum() for view in views] == list(prefixes.values())

    shard = pool.shards[0][0].with_suffix("")
    ours = indexed.IndexedDataset(str(shard))
    builder = indexed.IndexedDatasetBuilder(str(bench.folder / "theirs.bin"), np.uint16)
    for index in range(len(ours)):
        builder.add_document(ours[index], [len(ours[index])])
    builder.finalize(str(bench.folder / "theirs.idx"))
    for ending in (".bin", ".idx"):
        assert (bench.folder / f"theirs{ending}").read_bytes() == shard.with_suffix(ending).read_bytes()


@pytest.mark.parametrize("closed", [True, False])
def test_megatron_data_is_used_in_place(bench, reference, monkeypatch, closed):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    monkeypatch.setattr(inputs, "MEGATRON_DOCUMENTS", 70)
    texts, prefix = bench.documents("a"), bench.folder / "old.v1_text_document"
    builder = indexed.IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for text in texts:
        ids = reference[0].encode(text + EOS * closed).ids
        builder.add_document(ids, [2, len(ids) - 2])  # as two sentences
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    corpus = bench.prepare({"old": prefix.name, "new": bench.write("a.jsonl", texts)})
    (pool,) = corpus.pools["old"]
    assert {path.resolve().name for path, _ in pool.shards} == {f"{prefix.name}.bin"}
    out = bench.held(corpus, "old")
    assert bench.trained(corpus, "old") == [
        text for text in texts if text not in out + bench.held(corpus, "new")
    ]
    assert pool.fingerprint == corpus.pools["new"][0].fingerprint
    assert pool.read(3, 900)[0].tolist() == corpus.pools["new"][0].read(3, 900)[0].tolist()
    assert corpus.byte_lengths(corpus.held_out["old"]).tolist() == [len(text.encode()) for text in out]

    with pytest.raises(UserError, match="is already tokenized"):
        bench.prepare({"old": f"{prefix}.idx"}, tokenizer={"train": 300})
    small = bench.prepare({"new": "a.jsonl"}, tokenizer={"train": 260}).tokenizer_file
    with pytest.raises(UserError, match="the tokenizer has 260"):
        bench.prepare({"old": prefix.name}, tokenizer=str(small))
    os.truncate(f"{prefix}.bin", 1000)
    with pytest.raises(UserError, match="is shorter than"):
        bench.prepare({"old": prefix.name})


def write_megatron(prefix, documents):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    prefix.parent.mkdir(exist_ok=True)
    builder = indexed.IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for ids in documents:
        builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")


def test_sequences_are_documents_if_their_builder_ended_none(bench, reference):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    torch, texts = pytest.importorskip("torch"), bench.documents("a", 5)
    builder = indexed.IndexedDatasetBuilder(str(bench.folder / "old.bin"), np.uint16)
    for text in texts:
        builder.add_item(torch.tensor(reference[0].encode(text).ids))
    builder.finalize(str(bench.folder / "old.idx"))
    assert bench.trained(bench.prepare({"a": "old"}, share=0), "a") == texts


def test_no_damage_to_a_megatron_index_ends_in_a_traceback(bench, reference):
    write_megatron(bench.folder / "old", [reference[0].encode(text).ids for text in bench.documents("a", 3)])
    whole, refused = (bench.folder / "old.idx").read_bytes(), 0
    for at in range(17, len(whole), 2):
        (bench.folder / "old.idx").write_bytes(whole[:at] + b"\xf1" + whole[at + 1 :])
        try:
            bench.prepare({"a": "old"}, share=0)
        except UserError as error:
            refused += "old." in str(error)
    assert refused >= 40


def test_a_prefix_on_which_megatron_has_trained(bench, reference):
    texts, prefix = bench.documents("a"), bench.folder / "old" / "set[1]"
    write_megatron(prefix, [reference[0].encode(text).ids for text in texts])
    (prefix / "cache/GPTDataset_indices").mkdir(parents=True)
    (prefix / "cache/GPTDataset_indices/0f-GPTDataset-train-description.txt").write_text("{}")
    (prefix.parent / "README.md").write_text("About")
    for source in ("old/set[1]", "old", "old/*.idx"):
        assert bench.trained(bench.prepare({"a": source}, share=0), "a") == texts
    bench.write("old/raw.jsonl", texts)
    with pytest.raises(UserError, match=r"raw\.jsonl: lies among Megatron data"):
        bench.prepare({"a": "old"})


def test_megatron_ids_of_another_tokenizer_are_refused_even_if_in_range(bench, reference):
    other, _ = train_tokenizer(TokenizerSettings(train=300), bench.documents("other"))
    texts = [text + " the" * 40 for text in bench.documents("a")]
    write_megatron(bench.folder / "other", [other.encode(text).ids for text in texts])
    with pytest.raises(UserError, match="make no text with this tokenizer"):
        bench.prepare({"a": "other"})
    write_megatron(bench.folder / "own", [reference[0].encode(text).ids for text in texts])
    write_megatron(bench.folder / "synthetic", np.random.default_rng(0).integers(300, size=(50, 200)))
    assert len(bench.prepare({"a": "own", "b": "synthetic"}, share=0).pools["b"][0]) == 50


@pytest.mark.parametrize("stray", ["download.sh", "a.jsonl.md5", "b.jsonl.part", "SHA256SUMS"])
def test_what_lies_about_in_a_dataset_is_never_trained_on(bench, stray):
    bench.write("set/a.jsonl", ["one"])
    (bench.folder / "set" / "story.txt").write_text("two")
    assert bench.trained(bench.prepare({"a": "set"}, share=0), "a") == ["one", "two"]
    (bench.folder / "set" / stray).write_text("three")
    with pytest.raises(UserError, match=f"{stray}: lies among record files"):
        bench.prepare({"a": "set"})


def test_a_worker_gets_neighbouring_tasks(monkeypatch, tmp_path):
    runs, done = [], []
    monkeypatch.setattr(
        executors, "map_ordered", lambda work, given, _: map(work, runs.extend(given) or runs)
    )
    finished = executors.run_tasks(done.append, range(100), ExecutorSettings(workers=2), tmp_path)
    assert list(finished) == done == list(range(100))
    assert runs[:2] == [range(12), range(12, 24)]


def test_an_unreachable_hub_is_a_clear_error(bench, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{filename}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.raises(UserError, match="corpsu/web: no such file or folder, and the Hub gave no such"):
            bench.prepare({"a": "corpsu/web"})
        monkeypatch.setattr("time.sleep", lambda wait: wait < 0.1 or pytest.fail("it retries"))
        with pytest.raises(UserError, match="tokenizer owner/absent: no such file, and the Hub gave no"):
            bench.prepare({"a": bench.write("a.jsonl", ["one"])}, tokenizer="owner/absent")


# Runs the array's tasks in turn, as Slurm would on its nodes.
SBATCH = """#!/bin/bash
script="${@: -1}"; cp "$script" "$(dirname "$0")/script"
for task in $(seq 0 "$(sed -n 's/^#SBATCH --array=0-//p' "$script")"); do
  SLURM_ARRAY_TASK_ID=$task SLURM_NODELIST=here bash "$script" >/dev/null 2>&1
done
echo Submitted batch job 1
"""


def test_slurm_gives_the_local_result_and_brings_errors_back(bench, small_parts, monkeypatch):
    pytest.importorskip("datatrove")
    tools = bench.folder / "tools"
    tools.mkdir()
    for name, body in {
        "sbatch": SBATCH,
        "srun": '#!/bin/bash\nexec "${@:4}"',
        "scontrol": "",
        "scancel": "",
    }.items():
        (tools / name).write_text(body or "#!/bin/sh\n")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    slurm = ExecutorSettings(kind="slurm", partition="cpu", sbatch={"account": "lab"})
    domains = {"a": bench.write("a.jsonl", bench.documents("a"))}
    corpus = bench.prepare(domains, "on slurm", workers=2, executor=slurm)
    assert bench.fingerprints(corpus) == bench.fingerprints(bench.prepare(domains))
    script = (tools / "script").read_text().splitlines()
    assert {"#SBATCH --partition=cpu", "#SBATCH --account=lab", "#SBATCH --wait"} <= set(script)

    (bench.folder / "b.jsonl").write_text(json.dumps({"text": 5}))
    with pytest.raises(UserError, match=r"b.jsonl:1: 'text' should be text"):
        bench.prepare({"a": "b.jsonl"}, executor=slurm)
    (tools / "sbatch").write_text("#!/bin/sh\nexit 1")
    with pytest.raises(UserError, match="1 of 1 tasks did not finish"):
        bench.prepare({"a": "b.jsonl"}, executor=slurm)
