import hashlib
import shutil
import struct

import fasttext
import pytest
from moemix.common.errors import UserError
from moemix.common.files import write_json
from moemix.scaffold_classifier.classifier import POSITIVE, Classifier, feature_lines, is_whole


def test_scores_are_those_of_fasttext_on_the_stored_file(classifier, texts):
    model = fasttext.load_model(str(classifier.folder / "model.bin"))
    code, prose = texts.code(1, seed=1)[0], texts.prose(1, seed=1)[0]
    given = ["", "?", "数学 ≤ 🙂", code, prose, code[:40] + prose, (code + prose) * 200]
    for score, line in zip(classifier.score(given), feature_lines(given, classifier.features), strict=True):
        # fastText adds 1e-5 to a probability, and sums a long text in float32.
        chances = dict(zip(*model.predict(line, k=2), strict=True))
        assert score == pytest.approx(chances[POSITIVE], abs=2e-3 if len(line) > 10**4 else 2e-5)


@pytest.mark.parametrize("join", ["\n", "\r\n", " </s> ", "\0</s>\0", "\n</s>\n", " __label__negative "])
def test_text_is_scored_to_its_end_whatever_it_holds(classifier, texts, join):
    opening, rest = texts.prose(1, seed=2)[0], "".join(texts.code(10, seed=2))
    alone, joined, clean = classifier.score([opening, opening + join + rest, f"{opening} {rest}"])
    assert alone < 0.5 < joined
    assert joined == pytest.approx(clean, abs=0.02)


def test_a_score_does_not_depend_on_the_batch(classifier, texts):
    given = texts.code(400, seed=3) + texts.prose(400, seed=3)
    assert classifier.score(given).tolist() == [classifier.score([text])[0] for text in given]
    assert classifier.score([]).shape == (0,)


def test_shortness_earns_no_score(classifiers):
    assert classifiers["structure"].score([""])[0] == 0.5


def test_a_cut_model_and_a_wrong_folder_are_refused(classifier, tmp_path):
    with pytest.raises(UserError, match="moemix scaffold train"):
        Classifier(tmp_path)
    model = shutil.copytree(classifier.folder, tmp_path / "copy") / "model.bin"
    model.write_bytes(model.read_bytes()[:200])
    with pytest.raises(UserError, match="damaged"):
        Classifier(model.parent).score(["text"])


def test_a_folder_put_together_by_hand_is_refused(classifier, tmp_path):
    folder = shutil.copytree(classifier.folder, tmp_path / "copy")

    def refused(message, **changes):
        sha256 = hashlib.sha256((folder / "model.bin").read_bytes()).hexdigest()
        write_json(folder / "classifier.json", classifier.about | {"sha256": sha256} | changes, 1)
        with pytest.raises(UserError, match=message):
            Classifier(folder).score(["text"])

    refused(r"validation\.tau", validation={})
    refused(r"validation\.tau", validation={"tau": "0.5", "curve": []})
    refused(r"validation\.curve", validation={"tau": 0.5, "curve": [{}]})
    refused("features: .*'plain'", features="words")
    refused("is not the", features="plain" if classifier.features == "structure" else "structure")
    model = (folder / "model.bin").read_bytes()
    strange = [model.replace(b"w_w_w\0", b"hello\0")] if classifier.features == "structure" else []
    for content in (model[:-70], *strange):
        (folder / "model.bin").write_bytes(content)
        refused("is damaged")
    (tmp_path / "lines.txt").write_text("__label__code a b\n__label__prose c d\n")
    fasttext.train_supervised(str(tmp_path / "lines.txt"), thread=1, verbose=0).save_model(
        f"{folder}/model.bin"
    )
    refused("is not the")
    (folder / "model.bin").write_text("a pointer to a large file")
    refused("is not the")


def test_no_cut_or_misshapen_file_would_reach_fasttexts_loader(classifiers, tmp_path):
    model = (classifiers["plain"].folder / "model.bin").read_bytes()
    assert is_whole(model)
    assert not any(is_whole(model[:size]) for size in range(0, len(model), 7))
    assert not is_whole(model + b"\0") and not is_whole(model[:-4] + struct.pack("<f", float("nan")))
    # dim, wordNgrams, loss, model, bucket, maxn; entries, words, labels, pruned words; the output's shape
    for place in (8, 28, 32, 36, 40, 48, 64, 68, 72, 84, len(model) - 80, len(model) - 72):
        for number in (-2, 5, 2**31 - 1):
            assert not is_whole(model[:place] + struct.pack("<i", number) + model[place + 4 :])
    (tmp_path / "lines.txt").write_text("__label__positive a b\n__label__negative c d\n")
    for options, usable in (({"dim": 3}, True), ({"wordNgrams": 2, "bucket": 9}, False)):
        other = fasttext.train_supervised(str(tmp_path / "lines.txt"), thread=1, verbose=0, **options)
        other.save_model(str(tmp_path / "other.bin"))
        assert is_whole((tmp_path / "other.bin").read_bytes()) == usable
