import json
import random
import shutil
from unittest.mock import Mock, patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.common.records import read_records, write_records
from moemix.common.settings import load_settings
from moemix.data_mix.curate import duplicates, inputs, pipeline, stages
from moemix.data_mix.curate.documents import Document
from moemix.data_mix.curate.pipeline import curate
from moemix.data_mix.curate.settings import CurateSettings

ONE = CurateSettings(executor={"workers": 1})
WORDS = (  # noqa: SIM905
    "the of and to that with river town morning people walked garden because winter letter mother early "
    "road house quiet evening children market bridge summer always brought little window country"
).split()


def prose(seed, words=150):
    return " ".join(random.Random(seed).choices(WORDS, k=words)) + "."


def program(name):
    return f"def {name}(values):\n    return sorted(values, reverse=True)\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def stored(out):
    folders = sorted(path for path in out.iterdir() if path.is_dir())
    return {folder.name: [record.fields for record in read_records(folder)] for folder in folders}


def counts(section):
    return {reason: entry["count"] for reason, entry in section.items()}


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Several parts, with an exact and a near duplicate far from their originals."""
    monkeypatch.setattr(inputs, "PART_BYTES", 8 * 8000)
    texts = [*map(prose, range(40)), prose(3), prose(5) + " The end.", "Too short."]
    write_records(tmp_path / "in.jsonl", ({"Content": text, "n": n} for n, text in enumerate(texts)))
    return tmp_path / "in.jsonl"


def test_every_record_is_kept_or_counted(corpus, tmp_path):
    report = curate(corpus, tmp_path / "out", ONE)
    assert len(list((tmp_path / "out/web").iterdir())) > 3
    assert stored(tmp_path / "out") == {
        "web": [
            {"origin": f"in.jsonl:{n + 1}", "n": n, "text": prose(n), "language": "en"} for n in range(40)
        ]
    }
    assert report["domains"] == {"web": {"documents": 40, "bytes": sum(len(prose(n)) for n in range(40))}}
    assert counts(report["dropped"]) == {"exact_duplicate": 1, "near_duplicate": 1, "too_short": 1}
    example = report["dropped"]["near_duplicate"]["examples"][0]
    assert (example["origin"], example["detail"]) == ("in.jsonl:42", "repeats in.jsonl:6")


def test_workers_and_slices_change_no_byte(corpus, tmp_path, monkeypatch):
    curate(corpus, tmp_path / "one", ONE)
    monkeypatch.setattr(pipeline, "count_slices", lambda _: 3)
    curate(corpus, tmp_path / "two", CurateSettings(executor={"workers": 2}))
    one, two = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.json*")}
        for name in ("one", "two")
    )
    assert one == two


@pytest.mark.parametrize("stage", [stages.Sorter, stages.Writer])
def test_it_resumes_without_repeating_work(corpus, tmp_path, monkeypatch, stage):
    expected, work, calls = curate(corpus, tmp_path / "whole", ONE), stage.__call__, []

    def stop_once(self, task):
        calls.append(task)
        if len(calls) == 3:
            raise KeyboardInterrupt
        work(self, task)

    monkeypatch.setattr(stage, "__call__", stop_once)
    with pytest.raises(KeyboardInterrupt):
        curate(corpus, tmp_path / "out", ONE)
    assert not (tmp_path / "out/web").exists()
    assert curate(corpus, tmp_path / "out", ONE) == curate(corpus, tmp_path / "out", ONE) == expected
    assert len(calls) == len(set(calls)) + 1
    assert stored(tmp_path / "out") == stored(tmp_path / "whole")


def test_nothing_is_replaced_unasked(corpus, tmp_path):
    out, tree = tmp_path / "out", write(tmp_path / "tree", {"a.py": program("a")})
    curate(corpus, out, ONE)
    with pytest.raises(UserError, match="--overwrite"):
        curate(tree, out, ONE)
    with pytest.raises(UserError, match="where the output goes"):
        curate(out / "web", out, ONE, overwrite=True)
    write(out, {"code/mine.txt": "mine"})
    with pytest.raises(UserError, match="in the way"):
        curate(tree, out, ONE, overwrite=True)
    assert len(stored(out)["web"]) == 40
    (out / "code").rename(out / "notes")
    curate(tree, out, ONE, overwrite=True)
    assert list(stored(out)) == ["code", "notes"]


def test_a_source_tree_gives_up_no_secret(tmp_path):
    secret = "Zq7" * 12
    private = f"{program('private')}NOTE = '{secret}'\n"
    tree = write(
        tmp_path / "repo",
        {
            "src/app.py": b"\xef\xbb\xbf" + program("app").replace("\n", "\r\n").encode(),
            "src/wide.py": program("wide").encode("utf-16"),
            "src/latin.py": b"# caf\xe9\n" + program("latin").encode(),
            "src/client.py": f"{program('client')}TOKEN = 'ghp_{secret}'\n",
            "src/local_settings.py": private,
            "README.md": prose(0),
            "data/news.jsonl": json.dumps({"text": prose(1)}),
            "data/users.csv": f"name,pin\nana,{secret}\n",
            "package.json": json.dumps({"name": secret}),
            "notes.txt": f"{prose(2)} {secret}",
            "vendor/lib.py": private,
            ".gitignore": "local_*.py\n",
            ".git/hooks/hook.py": private,
            ".env": secret,
            "deploy/id_rsa": secret,
            "../outside.py": private,
        },
    )
    (tree / "src/link.py").symlink_to(tmp_path / "outside.py")
    out, settings = tree / "curated", ONE.model_copy(update={"exclude": ["vendor/"]})
    report = curate(tree, out, settings)
    assert {name: [row["text"] for row in rows] for name, rows in stored(out).items()} == {
        "code": [program("app"), program("wide")], "code_nl": [prose(0)], "web": [prose(1)],
    }  # fmt: skip
    assert counts(report["dropped"]) == {"not_utf8": 1, "secret": 1}
    assert counts(report["skipped"]) == {
        "data_file": 3, "excluded": 1, "gitignored": 1, "hidden": 3, "link": 1, "secret_file": 1,
    }  # fmt: skip
    assert secret not in (out / "report.json").read_text()
    assert curate(tree, out, settings) == report  # its own output is no input
    for number, part in enumerate([tree / "src", tree / "src/*.py", tree / "s*/**"]):
        curate(part, tmp_path / f"part{number}", ONE)
        assert [row["text"] for row in stored(tmp_path / f"part{number}")["code"]] == [
            program("app"), program("wide"),
        ]  # fmt: skip


def test_a_named_input_keeps_its_domain_and_wins_among_duplicates(tmp_path):
    write(tmp_path, {"crawl/a.txt": prose(0), "crawl/b.html": f"<p>{prose(1)}</p>", "law.txt": prose(0)})
    curate([tmp_path / "crawl", f"legal={tmp_path / 'law.txt'}"], tmp_path / "out", ONE)
    texts = {name: [row["text"] for row in rows] for name, rows in stored(tmp_path / "out").items()}
    assert texts == {"legal": [prose(0)], "web": [prose(1)]}


def test_a_part_from_which_nothing_is_kept(tmp_path):
    report = curate(write(tmp_path / "in", {"__init__.py": ""}), tmp_path / "out", ONE)
    assert (report["domains"], counts(report["dropped"])) == ({}, {"too_short": 1})


def test_misleading_fields_lose_no_prose(tmp_path):
    fields = [{"path": "/news.php"}, {"path": "/a.html"}, {"path": "/reset-password"}, {"language": "sh"}]
    texts = [f"{prose(n)}\n\n{prose(n + 9)}" for n in range(len(fields))]
    write_records(tmp_path / "in.jsonl", (f | {"text": text} for f, text in zip(fields, texts, strict=True)))
    curate([tmp_path / "in.jsonl", write(tmp_path / "in", {"a.txt": prose(20)})], tmp_path / "out", ONE)
    rows = stored(tmp_path / "out")["web"]
    assert [row["text"] for row in rows] == [*texts, prose(20)]
    assert rows[-1]["path"] == "in/a.txt"


def test_a_shared_licence_makes_no_duplicates(tmp_path):
    licence = f"# Copyright. {prose(0, 3000)}\n"
    curate(write(tmp_path / "in", {f"{n}.py": licence + program(n) for n in "ab"}), tmp_path / "out", ONE)
    assert len(stored(tmp_path / "out")["code"]) == 2


def test_own_metrics_and_changed_rules(corpus, tmp_path):
    write(
        tmp_path,
        {
            "mine.py": "def rivers(text):\n    return text.count('river')\n",
            "rules.yaml": "executor: {workers: 1}\nnear_duplicates: no\nrules:\n  too_short: off\n"
            "  short_prose: {min: 50}\n  wet: {metric: 'mine.py:rivers', max: 5, domains: web}\n",
        },
    )
    settings = load_settings(CurateSettings, tmp_path / "rules.yaml")
    report = curate(corpus, tmp_path / "out", settings)
    assert report["dropped"]["wet"]["count"] == sum(r.text().count("river") > 5 for r in read_records(corpus))
    assert report["dropped"]["short_prose"]["examples"][0]["detail"] == "9 < 50"
    write(tmp_path, {"mine.py": "def rivers(text):\n    return 1 / 0\n"})
    with pytest.raises(UserError, match=r"in\.jsonl:1: .*ZeroDivisionError"):
        curate(corpus, tmp_path / "out", settings, overwrite=True)
    assert (tmp_path / "out/web").is_dir()


@pytest.mark.parametrize(
    ("files", "rules", "message"),
    [
        ({"a.jsonl": '{"text": "a"}\n{"text": '}, {}, r"a\.jsonl:2: not valid JSON"),
        ({"a.jsonl": '{"story": "a"}\n'}, {}, "story"),
        ({"a.jsonl": ""}, {}, "in holds no records"),
        ({"a.png": "x"}, {}, "found no source code.*1 other_file"),
        ({"a.py": ""}, {"x": {"metric": "sise", "max": 1}}, "did you mean 'size'"),
        ({"a.py": ""}, {"syntax": {"domains": "cod"}}, "did you mean 'code'"),
    ],
)
def test_bad_input_is_named(tmp_path, files, rules, message):
    with pytest.raises(UserError, match=message):
        curate(write(tmp_path / "in", files), tmp_path / "out", CurateSettings(rules=rules))


@pytest.mark.parametrize(("shared", "low", "high"), [(0.6, 0, 0.05), (0.8, 0.28, 0.52), (0.95, 0.97, 1)])
def test_minhash_matches_as_often_as_the_formula_says(shared, low, high):
    assert low <= 1 - (1 - shared**duplicates.ROWS) ** duplicates.BANDS <= high
    shift, matches = round(200 * (1 - shared) / (1 + shared)), 0
    for trial in range(150):
        words = [f"w{trial}x{n}" for n in range(204 + shift)]
        first, second = (
            duplicates.keys_of(Document(" ".join(part), ""), True) for part in (words[:204], words[shift:])
        )
        matches += bool(set(first) & set(second))
    assert low <= matches / 150 <= high


def test_the_number_of_slices_has_a_limit(tmp_path, monkeypatch):
    duplicates.save_keys(tmp_path / "keys.npy", np.arange(999, dtype=np.uint64), np.ones(999, int))
    monkeypatch.setattr(duplicates, "HELD_KEYS", 100)
    assert [duplicates.count_slices([tmp_path / "keys.npy"] * n) for n in (1, 1000)] == [11, 64]


SORTED_FILES = ["keys.npy", "rows.npy", "documents.jsonl.zst", "tally.json", "receipt.json"]
WORK_FILES = [*SORTED_FILES, "matches-0.npy", "part-000001.jsonl.zst", "tally-1.json", "receipt-1.json"]


@pytest.mark.parametrize(
    ("stop", "name"),
    [("match", name) for name in SORTED_FILES]
    + [("_seal", name) for name in WORK_FILES]
    + [("publish", name) for name in ("report.json", "part-000001.jsonl.zst")],
)
def test_damaged_work_is_done_again_and_runs_no_code(corpus, tmp_path, stop, name):
    expected, out = curate(corpus, tmp_path / "whole", ONE), tmp_path / "out"
    with patch.object(pipeline, stop, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        curate(corpus, tmp_path / "stopped", ONE)
    path = next((tmp_path / "stopped").rglob(name))
    whole, path = path.read_bytes(), out / path.relative_to(tmp_path / "stopped")
    flipped = whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]
    trap = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    for content in (whole[:-9], whole[:20] + bytes(999), flipped, b"", trap, None):
        shutil.copytree(tmp_path / "stopped", out)
        path.unlink() if content is None else path.write_bytes(content)
        assert curate(corpus, out, ONE) == expected
        assert stored(out) == stored(tmp_path / "whole")
        shutil.rmtree(out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("moved", "lost"), [(0, True), (1, False), (2, False)])
def test_a_stop_while_the_domains_move_into_place_loses_nothing(corpus, tmp_path, moved, lost):
    given, out, move = (
        [corpus, write(tmp_path / "tree", {"a.py": program("a")})],
        tmp_path / "out",
        pipeline.publish,
    )
    expected, moves = curate(given, tmp_path / "whole", ONE), iter([move] * moved)
    stop = Mock(side_effect=KeyboardInterrupt)
    with (
        patch.object(pipeline, "publish", lambda *paths: next(moves, stop)(*paths)),
        pytest.raises(KeyboardInterrupt),
    ):
        curate(given, out, ONE)
    if lost:
        next(out.rglob("web/part-*")).unlink()
    assert curate(given, out, ONE) == expected
    assert stored(out) == stored(tmp_path / "whole")


@pytest.mark.parametrize("name", ["web/notes.txt", "mine/a.txt", "web/.notes", "web/part-000000.jsonl"])
def test_overwriting_removes_no_file_of_the_users(corpus, tmp_path, name):
    report = curate(corpus, out := tmp_path / "out", ONE)
    write(out, {name: "mine"})
    edited = report | {"version": 1, "domains": report["domains"] | {"mine": {}}}
    (out / "report.json").write_text(json.dumps(edited))
    with pytest.raises(UserError, match=f"{name}: is in the way"):
        curate(corpus, out, ONE, overwrite=True)
    assert (out / name).exists() and len(list(out.glob("web/part-*"))) > 1


def test_a_file_that_comes_during_the_work_is_kept_too(corpus, tmp_path, monkeypatch):
    curate(corpus, out := tmp_path / "out", ONE)
    work = pipeline._deduplicate
    monkeypatch.setattr(
        pipeline, "_deduplicate", lambda *given: write(out, {"web/mine": "x"}) and work(*given)
    )
    with pytest.raises(UserError, match="web/mine: is in the way"):
        curate(write(tmp_path / "in", {"a.txt": prose(0)}), out, ONE, overwrite=True)
    assert (out / "web/mine").exists()


def test_a_full_disk_at_the_last_step_loses_no_curation(corpus, tmp_path, monkeypatch):
    def write_json(path, *rest, write=pipeline.write_json):
        if path.name == "report.json":
            raise OSError("no space")
        write(path, *rest)

    curate(corpus, tmp_path / "out", ONE)
    monkeypatch.setattr(pipeline, "write_json", write_json)
    with pytest.raises(OSError, match="no space"):
        curate(write(tmp_path / "in", {"a.txt": prose(0)}), tmp_path / "out", ONE, overwrite=True)
    assert len(list(read_records(tmp_path / "out/web"))) == 40


def test_a_curation_that_lost_a_part_is_not_taken_for_finished(corpus, tmp_path):
    report = curate(corpus, tmp_path / "out", ONE)
    next((tmp_path / "out/web").iterdir()).unlink()
    with pytest.raises(UserError, match="has changed since it was curated"):
        curate(corpus, tmp_path / "out", ONE)
    assert curate(corpus, tmp_path / "out", ONE, overwrite=True) == report
    assert len(stored(tmp_path / "out")["web"]) == 40


def test_an_edited_report_is_replaced_on_request(corpus, tmp_path):
    report, path = curate(corpus, tmp_path / "out", ONE), tmp_path / "out/report.json"
    path.write_text(path.read_text().replace('"documents": 40', '"documents": 41'))
    with pytest.raises(UserError, match="has changed since it was curated"):
        curate(corpus, tmp_path / "out", ONE)
    assert curate(corpus, tmp_path / "out", ONE, overwrite=True) == report


def test_bad_arguments_are_named(corpus, tmp_path):
    with pytest.raises(UserError, match="an input is empty"):
        curate("", tmp_path / "out")
    with pytest.raises(UserError, match=r"exclude: .*'!'"):
        curate(corpus, tmp_path / "out", CurateSettings(exclude="!"))


KEYS = st.sampled_from([0, 1, 2, 3, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1])


@given(
    st.lists(st.lists(st.sets(KEYS, min_size=1, max_size=2), max_size=4), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([2, 32, 2**22]),
)
def test_sorted_slices_find_what_a_set_finds(tmp_path_factory, batches, slices, held):
    folder = tmp_path_factory.mktemp("keys")
    key_files = [folder / f"keys{n}.npy" for n in range(len(batches))]
    match_files = [folder / f"matches{n}.npy" for n in range(slices)]
    for file, batch in zip(key_files, batches, strict=True):
        keys = np.array([key for row in batch for key in row], np.uint64)
        duplicates.save_keys(file, keys, np.array([len(row) for row in batch], int))
    with patch.object(duplicates, "HELD_KEYS", held):
        for index in range(slices):
            duplicates.match_slice(key_files, match_files, index)
    seen = set()
    for number, batch in enumerate(batches):
        expected = {}
        for row, keys in enumerate(batch):
            if keys & seen:
                expected[row] = min(key % 2 for key in keys & seen)
            seen |= keys
        rows, _, near = duplicates.duplicates_in(number, match_files).tolist()
        assert dict(zip(rows, near, strict=True)) == expected


def test_a_dataset_is_read_under_any_name_and_a_broken_one_beside_a_script_is_named(tmp_path):
    record = json.dumps({"text": prose(0)}) + "\n"
    files = {
        "dump/part-00000": record,
        "dump/SHA256SUMS": "0f a",
        "set/get.py": "",
        "set/a.jsonl": record[:-9],
    }
    report = curate(write(tmp_path / "in", files), tmp_path / "out", ONE)
    assert [row["text"] for row in stored(tmp_path / "out")["web"]] == [prose(0)]
    assert counts(report["skipped"]) == {"broken_data_file": 1, "other_file": 1}


@pytest.mark.parametrize("content", ["", '{"text": "x"}\n'])
def test_an_empty_result_replaces_no_curation(tmp_path, content):
    write(tmp_path, {"a.txt": prose(1), "empty.jsonl": content})
    curate(tmp_path / "a.txt", tmp_path / "out", ONE)
    before = list(read_records(tmp_path / "out/web"))
    with pytest.raises(UserError, match="no document was kept"):
        curate(tmp_path / "empty.jsonl", tmp_path / "out", ONE, overwrite=True)
    assert len(list(read_records(tmp_path / "out/web"))) == len(before) == 1
