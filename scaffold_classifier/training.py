"""Training the classifier."""

import errno
import hashlib
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..common.cache import work_folder
from ..common.errors import UserError, require
from ..common.files import PARTIAL, publish, refuse_current, remove, write_json
from ..common.progress import note, progress
from ..common.records import read_records
from ..common.threads import interruptibly
from .classifier import (
    ABOUT,
    END,
    MODEL,
    NEGATIVE,
    POSITIVE,
    VERSION,
    Classifier,
    Scorer,
    feature_lines,
    input_files,
    is_whole,
)
from .metrics import validate
from .sampling import Span, Split, Spool, draw
from .settings import ClassifierSettings

# One thread makes the result repeatable. With two labels the model is linear, so a few dimensions do.
FASTTEXT = {"dim": 8, "lr": 0.1, "epoch": 5, "minCount": 3, "thread": 1, "verbose": 0}
# A whole document gives itself away by a cue or two, and the other features then learn nothing.
# On a few tokens at a time, every feature has to earn its own weight.
SNIPPET = 16
SNIPPETS, MAX_SNIPPETS_EACH = 2_000_000, 32
MAX_REPEATS = 20  # of labelled maths, which is repeated until it weighs as much as the rest
ROWS_AT_ONCE = 2000


def read_texts(sources: Sequence[str | Path], text_field: str | None = None) -> Iterator[str]:
    """The texts of files, folders or globs. A missing one is refused before any is read."""
    return (record.text(text_field) for file in input_files(sources) for record in read_records(file))


def train_classifier(
    positive: Iterable[str],
    negative: Iterable[str],
    out: Path | str,
    settings: ClassifierSettings | None = None,
    maths: tuple[Iterable[str], Iterable[str]] | None = None,
) -> Classifier:
    """Train on two streams of text, and write the folder `out`, in place of any classifier there.

    `maths` is labelled maths to add: worked documents, and expository ones.
    """
    require("scaffold", "fasttext")
    out, settings = Path(out), settings or ClassifierSettings()
    if out.is_file() or {path.name for path in out.glob("*")} not in (set(), {MODEL, ABOUT}):
        raise UserError(f"{out}: holds something other than a classifier; choose a new folder")
    refuse_current(out)
    classes = {"validation": {"positive": positive, "negative": negative}}
    if maths:
        classes["maths_validation"] = {"worked": maths[0], "expository": maths[1]}
    target = out.resolve()
    with work_folder(target) as work:
        scratch = work / PARTIAL  # which the lock clears after a killed run
        scratch.mkdir()
        with tempfile.TemporaryFile(dir=scratch) as file:
            spool = Spool(file)
            splits = {
                key: draw(pair, settings.samples, settings.seed, spool) for key, pair in classes.items()
            }
            scorer = _fit(list(splits.values()), spool, settings, scratch / "train.txt")
            figures = {key: _validate(scorer, split, spool) for key, split in splits.items()}
        sha256 = _save(scorer, scratch / MODEL)
        about = settings.model_dump(include=set(ClassifierSettings.model_fields))
        write_json(scratch / ABOUT, about | {"sha256": sha256} | figures, VERSION)
        remove(target)
        publish(scratch, target)
    return Classifier(target)


def describe(classifier: Classifier) -> str:
    """The validation figures, as text."""
    lines = []
    for key, title in (("validation", "Validation"), ("maths_validation", "Labelled maths")):
        if figures := classifier.about.get(key):
            size, near = figures["documents_per_class"], figures["near_duplicates_left_out"]
            lines += [
                f"{title}: {size:,} + {size:,} documents ({near:,} near duplicates left out), "
                f"AUC {figures['auc']:.4f}; trained on {figures['trained_on_per_class']:,} of each class",
                f"τ was set on {figures['tau_set_on']:,} other negatives, to let through 1 new negative "
                f"in {1 / figures['expected_false_positive_rate']:,.0f}",
                "           τ  accuracy  precision  recall  false positives",
            ]
            for row in sorted([*figures["curve"][9::20], figures], key=lambda row: row["tau"]):
                precision = "-" if row["precision"] is None else f"{row['precision']:.4f}"
                lines.append(
                    f"{row['tau']:12.10g}  {row['accuracy']:8.4f}  {precision:>9}  {row['recall']:6.4f}  "
                    f"{row['false_positives']:15,}{'  <- τ' if row is figures else ''}"
                )
            if figures["recall"] < 0.5:
                lines.append("Some negatives outscore most positives, so pick by top and not at this τ.")
    return "\n".join(lines)


def _fit(splits: Sequence[Split], spool: Spool, settings: ClassifierSettings, path: Path) -> Scorer:
    import fasttext

    rows: list[tuple[str, Span]] = []
    for split in splits:
        repeats = min(max(len(splits[0].train.positive) // len(split.train.positive), 1), MAX_REPEATS)
        for label, spans in zip((POSITIVE, NEGATIVE), split.train, strict=True):
            rows += [(label, span) for span in spans] * repeats
    cut = settings.features == "structure"
    rounds = min(max(SNIPPETS // len(rows), 1), MAX_SNIPPETS_EACH) if cut else 1
    rng = random.Random(settings.seed)
    with (
        path.open("w", encoding="utf-8") as file,
        progress("Writing features", "examples", rounds * len(rows)) as advance,
    ):
        for _ in range(rounds):
            rng.shuffle(rows)  # fastText reads its file in order
            for first in range(0, len(rows), ROWS_AT_ONCE):
                labels, spans = zip(*rows[first : first + ROWS_AT_ONCE], strict=True)
                texts = [_snippet(text, rng) if cut else text for text in spool.read(spans)]
                lines = zip(labels, feature_lines(texts, settings.features), strict=True)
                file.writelines(f"{label} {line}\n" for label, line in lines)
                advance(len(texts))
    note(f"Training fastText on {rounds * len(rows):,} examples")
    model = interruptibly(lambda: fasttext.train_supervised(str(path), seed=settings.seed, **FASTTEXT))
    path.unlink()
    if cut:
        # The word that ends each line has learnt to count a snippet's tokens, and would lift short texts.
        vectors = model.get_input_matrix()
        vectors[model.get_word_id(END)] = 0
        model.set_matrices(vectors, model.get_output_matrix())
    return Scorer(model, settings.features)


def _snippet(text: str, rng: random.Random) -> str:
    start = rng.randrange(max(len(text) - SNIPPET, 0) + 1)
    return text[start : start + SNIPPET]


def _validate(scorer: Scorer, split: Split, spool: Spool) -> dict[str, Any]:
    return {
        "trained_on_per_class": len(split.train.positive),
        "near_duplicates_left_out": split.near_duplicates,
        **validate(*(scorer.score(spool.read(spans)) for spans in (*split.validation, split.calibration))),
    }


def _save(scorer: Scorer, path: Path) -> str:
    """Returns the file's SHA-256."""
    scorer.model.save_model(str(path))
    if not is_whole(content := path.read_bytes()):
        raise OSError(errno.ENOSPC, "the classifier was not written whole; is the disk full?")
    return hashlib.sha256(content).hexdigest()
