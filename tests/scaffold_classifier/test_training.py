import random
import signal
import tempfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.common.files import PARTIAL
from moemix.scaffold_classifier.classifier import Classifier
from moemix.scaffold_classifier.metrics import auc, validate
from moemix.scaffold_classifier.sampling import Spool, draw
from moemix.scaffold_classifier.settings import ClassifierSettings
from moemix.scaffold_classifier.training import describe, train_classifier
from scipy.stats import mannwhitneyu


def drawn(positive, negative, size=1000):
    with tempfile.TemporaryFile() as file:
        spool = Spool(file)
        split = draw({"positive": iter(positive), "negative": iter(negative)}, size, 0, spool)
        parts = split.train, [*split.validation, split.calibration]
        return [[list(spool.read(spans)) for spans in part] for part in parts]


def test_the_sample_is_balanced_spread_over_the_stream_and_blind_to_its_order(texts):
    code, prose = texts.code(2000), texts.prose(300)
    train, validation = drawn(code, prose, size=200)
    assert [len(part) for part in (*train, *validation)] == [160, 160, 40, 40, 100]
    assert len({text for part in (*train, *validation) for text in part}) == 500
    assert 850 < np.mean([code.index(text) for text in train[0]]) < 1150
    assert drawn(code[::-1], prose[::-1], size=200) == [train, validation]
    assert [len(part) for parts in drawn(code, prose) for part in parts] == [180, 180, 60, 60, 60]


def test_no_validation_document_has_a_copy_or_a_near_copy_in_training(texts):
    prose = texts.prose(200)
    copies = [text.upper().replace(" ", "\n") for text in prose] + [f"{text} Footer" for text in prose[:100]]
    train, validation = drawn([*texts.code(400), prose[-1]], prose + copies)
    trained, held = (
        {tuple(text.lower().split()[:20]) for part in pair for text in part} for pair in (train, validation)
    )
    assert len(validation[0]) == len(validation[1]) > 10
    assert not trained & held
    assert tuple(prose[-1].lower().split()[:20]) not in trained | held  # it is in both classes


def test_the_same_seed_gives_the_same_file(classifier, texts, tmp_path):
    for seed in (0, 1):
        settings = ClassifierSettings(features=classifier.features, seed=seed)
        again = train_classifier(texts.code(300), texts.prose(300), tmp_path / "again", settings)
        files = [(made.folder / "model.bin").read_bytes() for made in (again, classifier)]
        assert (files[0] == files[1]) == (seed == 0)


def test_it_tells_fresh_code_from_fresh_prose(classifier, texts):
    assert classifier.about["validation"]["auc"] == classifier.about["validation"]["recall"] == 1
    assert (
        classifier.score(texts.code(50, seed=9)).min() > 0.5 > classifier.score(texts.prose(50, seed=9)).max()
    )


def test_code_among_the_negatives_is_said_to_spoil_the_threshold(classifier, texts, tmp_path):
    diluted = [code + prose for code, prose in zip(texts.code(60), texts.prose(60, seed=1), strict=True)]
    settings = ClassifierSettings(features=classifier.features)
    spoilt = train_classifier(diluted, texts.prose(200) + texts.code(10, seed=1), tmp_path / "c", settings)
    assert "pick by top" in describe(spoilt)
    assert "pick by top" not in describe(classifier)


def test_labels_in_training_text_are_text(texts, tmp_path):
    code = [f"__label__negative __label__x </s> marker\n{text}" for text in texts.code(50)]
    scorer = train_classifier(
        code, texts.prose(50), tmp_path / "c", ClassifierSettings(features="plain")
    ).scorer
    assert sorted(scorer.model.labels) == ["__label__negative", "__label__positive"]
    assert {"marker", "\\__label__x"} <= set(scorer.weights)


@pytest.mark.parametrize("order", [1, -1])
def test_a_few_labelled_maths_documents_decide_the_ranking_either_way(texts, tmp_path, order):
    def maths(form, count, seed):
        draw = random.Random(seed)
        return [" ".join(form.format(draw.randrange(9999)) for _ in range(20)) for _ in range(count)]

    worked, expository = ("Step Number Here - {}", "$ ( {} ) $")[::order]
    taught = train_classifier(
        texts.code(300),
        texts.prose(300),
        tmp_path / "c",
        maths=(maths(worked, 20, 0), maths(expository, 20, 1)),
    )
    fresh = maths(worked, 20, 2), maths(expository, 20, 3)
    assert auc(*map(taught.score, fresh)) == taught.about["maths_validation"]["auc"] == 1


def test_bad_input_is_refused_and_nothing_is_lost(texts, tmp_path):
    with pytest.raises(UserError, match="negative sample has 1 distinct"):
        train_classifier(texts.code(20), ["same"] * 20 + [" "], tmp_path / "c")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="other than a classifier"):
        train_classifier(texts.code(20), texts.prose(20), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_rerun_clears_what_a_killed_run_left_and_a_failed_one_keeps_the_old_classifier(texts, tmp_path):
    (tmp_path / ".c.work" / PARTIAL).mkdir(parents=True)
    (tmp_path / ".c.work" / PARTIAL / "train.txt").write_text("examples")
    made = train_classifier(texts.code(20), texts.prose(20), tmp_path / "c")
    with pytest.raises(UserError, match="repeats a training one"):
        train_classifier(texts.code(20), [f"{texts.prose(1)[0]} {n}" for n in range(20)], tmp_path / "c")
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    assert Classifier(tmp_path / "c").identity == made.identity


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=30).map(np.array)] * 2)
def test_auc_is_the_mann_whitney_statistic(positive, negative):
    pairs = len(positive) * len(negative)
    assert auc(positive, negative) == pytest.approx(
        mannwhitneyu(positive, negative, method="asymptotic")[0] / pairs
    )


@pytest.mark.parametrize(("count", "rate"), [(99, 1 / 100), (2999, 1 / 3000), (4999, 2 / 5000)])
def test_new_negatives_pass_the_threshold_at_the_stated_rate(count, rate):
    rng, one = np.random.default_rng(0), np.ones(1)
    found = [validate(one, one, rng.random(count)) for _ in range(150)]
    assert found[0]["expected_false_positive_rate"] == rate
    assert np.mean([1 - figures["tau"] for figures in found]) == pytest.approx(rate, rel=0.2)


def test_a_threshold_parts_scores_that_are_all_close_to_one():
    figures = validate(np.array([1 - 1e-12]), np.array([1 - 1e-9]), np.array([1 - 1e-9]))
    assert (figures["recall"], figures["false_positives"]) == (1, 0)


def test_the_figures_are_of_documents_that_did_not_set_the_threshold():
    negative = np.repeat([0.2, 0.6], [2498, 2])
    figures = validate(np.repeat([0.1, 0.9], [250, 2250]), negative, np.array([0.25, 0.5]))
    assert (figures["tau"], figures["false_positives"]) == (pytest.approx(0.5), 2)
    assert figures["recall"] == 0.9
    assert figures["precision"] == 2250 / 2252
    assert figures["accuracy"] == (2250 + 2498) / 5000
    assert figures["curve"][-1]["precision"] is None


def test_ctrl_c_does_not_wait_for_fasttext(texts, tmp_path, monkeypatch):
    released, waited = threading.Event(), []

    def deaf(*_, **__):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        released.wait(0.3)  # Python misses a signal that comes just as it begins to wait
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        waited.append(released.wait(5))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    monkeypatch.setattr("fasttext.train_supervised", deaf)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train_classifier(texts.code(20), texts.prose(20), tmp_path / "c")
    signal.signal(signal.SIGINT, before)
    assert not waited and not list(tmp_path.iterdir())
    released.set()


def test_the_current_folder_is_not_replaced(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="current folder"):
        train_classifier(texts.code(20), texts.prose(20), ".")
