from types import SimpleNamespace

import fasttext
import pytest
from moemix.common.errors import UserError
from moemix.common.records import read_records, write_records
from moemix.scaffold_classifier import scoring, training
from moemix.scaffold_classifier.classifier import MODEL
from moemix.scaffold_classifier.scoring import score_files


@pytest.fixture
def records(texts, tmp_path):
    given = [text for pair in zip(texts.code(60, 5), texts.prose(60, 5), strict=True) for text in pair]
    records = [{"id": number, "text": text} for number, text in enumerate([*given, "", "数学"])]
    write_records(tmp_path / "in.jsonl", records)
    return records


def written(path):
    return [record.fields for record in read_records(path)]


def expected(classifier, records):
    scores = classifier.score(record["text"] for record in records)
    return [record | {"score": score} for record, score in zip(records, scores, strict=True)]


@pytest.mark.parametrize(("name", "workers"), [("out.jsonl", 1), ("out.jsonl.gz", 1), ("out.jsonl.zst", 2)])
def test_every_record_gets_its_score_in_order(classifiers, records, tmp_path, name, workers):
    classifier = classifiers["structure"]
    score_files(classifier, [tmp_path / "in.jsonl"] * 2, tmp_path / name, workers=workers, part_bytes=4000)
    assert written(tmp_path / name) == expected(classifier, records) * 2
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", name}


@pytest.mark.parametrize(("then", "kept"), [("structure", 3), ("plain", 0)])
def test_a_stopped_run_keeps_its_parts_for_the_same_classifier_only(
    classifiers, records, tmp_path, monkeypatch, then, kept
):
    score_part, done, out = scoring._score_part, [], tmp_path / "out.jsonl"

    def run(classifier, limit=None):
        def counted(*arguments):
            if len(done) == limit:
                raise KeyboardInterrupt
            done.append(arguments)
            return score_part(*arguments)

        done.clear()
        monkeypatch.setattr(scoring, "_score_part", counted)
        score_files(classifier, [tmp_path / "in.jsonl"], out, workers=1, part_bytes=4000)
        return len(done)

    with pytest.raises(KeyboardInterrupt):
        run(classifiers["structure"], limit=3)
    assert not out.exists()
    resumed = run(classifiers[then])
    assert written(out) == expected(classifiers[then], records)
    assert resumed == run(classifiers[then]) - kept


def test_a_score_that_came_with_the_record_is_kept(classifiers, tmp_path):
    write_records(tmp_path / "in.jsonl", [{"content": "x = 1", "score": 4}])
    score_files(classifiers["plain"], [tmp_path / "in.jsonl"], tmp_path / "out.jsonl")
    (record,) = written(tmp_path / "out.jsonl")
    assert record == {"content": "x = 1", "input_score": 4, "score": classifiers["plain"].score(["x = 1"])[0]}


@pytest.mark.parametrize(
    ("out", "message"),
    [("in.jsonl", "in.jsonl: is both an input and an output"), ("a.parquet", "the output is JSONL")],
)
def test_a_bad_output_is_refused(classifiers, records, tmp_path, out, message):
    with pytest.raises(UserError, match=message):
        score_files(classifiers["plain"], [tmp_path], tmp_path / out)
    assert written(tmp_path) == records


def test_a_record_without_text_is_named(classifiers, tmp_path):
    write_records(tmp_path / "in.jsonl", [{"text": "fine"}, {"text": None}])
    with pytest.raises(UserError, match=r"in\.jsonl:2"):
        score_files(classifiers["plain"], [tmp_path / "in.jsonl"], tmp_path / "out.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_full_disk_names_the_output_and_costs_no_finished_part(
    classifiers, records, tmp_path, disk_full_at
):
    arguments = classifiers["plain"], [tmp_path / "in.jsonl"], tmp_path / "out.jsonl"
    for room in (100, 8000):  # for no part, and for each part but not for all joined
        with pytest.raises(OSError) as error, disk_full_at(room):
            score_files(*arguments, workers=1, part_bytes=4000)
        assert str(error.value.filename) == str(arguments[2]) and not arguments[2].exists()
        assert bool(list(tmp_path.glob(".*/*.jsonl"))) == (room > 100)
    score_files(*arguments, workers=1, part_bytes=4000)
    assert written(arguments[2]) == expected(arguments[0], records)


def test_an_empty_input_is_refused(classifiers, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n")
    with pytest.raises(UserError, match="holds no records"):
        score_files(classifiers["plain"], [tmp_path / "in.jsonl"], tmp_path / "out.jsonl")


def test_a_classifier_that_a_full_disk_cut_off_is_noticed(tmp_path, classifiers, disk_full_at):
    folder = classifiers["plain"].folder
    scorer = SimpleNamespace(model=fasttext.load_model(str(folder / MODEL)))
    with pytest.raises(OSError, match="not written whole"), disk_full_at(1000):
        training._save(scorer, tmp_path / MODEL)
