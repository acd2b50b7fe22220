"""Scaffolds in a study: its classifier, its scores and its pools, each stored under what decides it.

The domain is divided into the scaffolds, as many ordinary documents of matching lengths, and the other
ordinary ones. A control arm swaps the roles of the first two. As no document is in two pools, the
matched ones repeat there exactly as scaffolds would, and the rest of the arm is untouched.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..common.arrays import open_arrays
from ..common.errors import UserError
from ..common.files import atomic, damaged, digest, make_once, mended_by_deleting
from ..common.progress import note
from ..common.workers import write_missing
from ..data_mix.arms import exact
from ..data_mix.corpus import Corpus
from ..data_mix.pool import Pool
from ..data_mix.prepare import prepare
from ..scaffold_classifier.classifier import ABOUT, MODEL, Classifier, Scorer
from ..scaffold_classifier.picking import match_lengths, pick
from ..scaffold_classifier.settings import ClassifierSettings, ScaffoldSettings
from .study import Study, StudyArm

RECIPE = 2  # raise it with any change to how classifiers are trained or pools are chosen
SCAFFOLDS, MATCHED, ORDINARY = "scaffolds", "ordinary-matched", "ordinary"
PART_TOKENS = 2**24
MAX_MISMATCH = 0.04  # in tokens, between scaffolds and control; the report flags repetition from 5%


class _OwnClassifier(Classifier):
    """One that the study trains again, once its folder is gone."""

    def __init__(self, folder: Path) -> None:
        for name in (ABOUT, MODEL):
            if not (folder / name).is_file():
                raise damaged(folder / name)
        with mended_by_deleting(folder):
            super().__init__(folder)

    @property
    def scorer(self) -> Scorer:
        with mended_by_deleting(self.folder):
            return super().scorer


def scaffold_pools(study: Study, corpus: Corpus) -> list[Pool]:
    """The pools that stand for the scaffolds' domain in every arm."""
    settings, folder = _settings(study), study.data_folder / "scaffolds"
    pools = corpus.pools[settings.domain]
    classifier = study_classifier(study, corpus)
    choice = [RECIPE, classifier.identity, settings.domain, settings.top, settings.tau]
    places = [pool.folder.name for pool in pools]  # the same documents may come to lie in other shards
    stored = folder / f"pools-{digest([choice, _identity(corpus, pools), places])}"

    def store() -> None:
        scores = np.concatenate([_scores(classifier, corpus, pool, folder) for pool in pools])
        _store_pools(settings, pools, scores, stored)

    make_once(stored, store)
    folders = [stored / name for name in (SCAFFOLDS, MATCHED, ORDINARY)]
    parts = [Pool(path, made_with=stored) for path in folders if path.exists()]  # an empty one has no folder
    if sum(map(len, parts)) != sum(map(len, pools)):
        raise damaged(stored, stored)
    return parts


def scaffold_split(pools: Sequence[Pool], arm: StudyArm | None) -> dict[str, Fraction]:
    """Each pool's share of the domain. What the scaffolds, or their control, leave is shared by tokens."""
    tokens = {pool.name: pool.tokens for pool in pools}
    if arm is None or arm.scaffold_share is None:
        if arm and arm.scaffold_control:
            raise UserError(
                "scaffold_control needs the scaffold_share of the arm that it controls for: "
                "at the natural share, it would be the baseline"
            )
        return {name: Fraction(size, sum(tokens.values())) for name, size in tokens.items()}
    chosen, matched = f"{pools[0].domain}/{SCAFFOLDS}", f"{pools[0].domain}/{MATCHED}"
    if arm.scaffold_control:
        if abs(tokens.get(matched, 0) / tokens[chosen] - 1) > MAX_MISMATCH:
            raise UserError(
                f"scaffold_control: too few ordinary documents match the scaffolds in length, as these are "
                f"{tokens[chosen] / sum(tokens.values()):.0%} of the tokens; lower scaffolds.top or raise tau"
            )
        chosen = matched
    share, others = exact(arm.scaffold_share), sum(tokens.values()) - tokens[chosen]
    return {name: share if name == chosen else (1 - share) * size / others for name, size in tokens.items()}


def study_classifier(study: Study, corpus: Corpus) -> Classifier:
    """The given classifier, or one trained on the study's training documents, and never on held-out ones."""
    settings, folder = _settings(study), study.data_folder / "scaffolds"
    if settings.classifier:
        return Classifier(settings.classifier)
    classes = [
        [pool for domain in sorted(domains) for pool in corpus.pools[domain]]
        for domains in (settings.positive, settings.negative)
    ]
    recipe = settings.model_dump(include=set(ClassifierSettings.model_fields))
    name = digest([RECIPE, recipe, [_identity(corpus, pools) for pools in classes]])
    stored = folder / f"classifier-{name}"

    def train() -> None:
        from ..scaffold_classifier.training import describe, train_classifier

        positive, negative = (_drawn(corpus, pools, settings) for pools in classes)
        note(describe(train_classifier(positive, negative, stored, settings)))

    make_once(stored, train)
    return _OwnClassifier(stored)


def audit_study(
    study: Study,
    out: Path,
    top: float | None = None,
    tau: float | None = None,
    benchmarks: Mapping[str, Sequence[str]] | None = None,
    samples: int = 20_000,
) -> dict[str, Any]:
    """Audit a study's own picks, against its own benchmarks unless others are given."""
    from ..eval.tasks.items import benchmark_texts
    from ..scaffold_classifier.audit import Document, write_audit

    settings = _settings(study)
    corpus = prepare(study.domains, study.tokenizer, study.held_out, study.data_folder, None, study.executor)
    documents = (
        Document(text, pool.name, f"document {index}")
        for pool in corpus.pools[settings.domain]
        for index, text in enumerate(corpus.texts(pool))
    )
    if top is None and tau is None:
        top, tau = settings.top, settings.tau
    benchmarks = benchmarks or benchmark_texts(study.eval)
    return write_audit(study_classifier(study, corpus), documents, out, top, tau, benchmarks, samples)


def _settings(study: Study) -> ScaffoldSettings:
    if not study.scaffolds:
        raise UserError("the study has no `scaffolds:` section")
    domain = study.scaffolds.domain
    if any(source.weight is not None for source in (study.domains[domain].sources or {}).values()):
        raise UserError(
            f"domains.{domain}: scaffolds are picked from the whole domain, so its sources cannot have "
            "weights; use max_tokens to limit a source"
        )
    return study.scaffolds


def _identity(corpus: Corpus, pools: Sequence[Pool]) -> list[str]:
    return [corpus.tokenizer_fingerprint, *(pool.fingerprint for pool in pools)]


def _drawn(corpus: Corpus, pools: Sequence[Pool], settings: ClassifierSettings) -> Iterator[str]:
    """Random documents, a few more than are needed, as some may be duplicates. The rest are never decoded."""
    rng, total = np.random.default_rng(settings.seed), sum(map(len, pools))
    for pool in pools:
        count = min(len(pool), -(-len(pool) * settings.samples * 5 // (4 * max(total, 1))))
        yield from corpus.texts(pool, np.sort(rng.choice(len(pool), count, replace=False)))


def _scores(classifier: Classifier, corpus: Corpus, pool: Pool, folder: Path) -> np.ndarray:
    """Each document's score. Parts are stored as they finish, so that a stopped run goes on."""
    stored = folder / f"scores-{digest([classifier.identity, _identity(corpus, [pool])])}"
    cuts = pool.lengths().cumsum().searchsorted(np.arange(PART_TOKENS, pool.tokens, PART_TOKENS))
    parts = [part for part in np.split(np.arange(len(pool)), cuts) if len(part)]
    paths = [stored / f"{part[0]}-{part[-1]}.npz" for part in parts]
    work = partial(_score_part, classifier, corpus, pool)
    write_missing(work, parts, paths, f"Scoring {pool.name}", "documents", len)
    return np.concatenate([np.empty(0), *map(_stored_scores, paths, parts)])


def _stored_scores(path: Path, part: np.ndarray) -> np.ndarray:
    with open_arrays(path, damaged(path)) as file:
        return file["scores"].reshape(len(part))


def _score_part(classifier: Classifier, corpus: Corpus, pool: Pool, indices: np.ndarray, path: Path) -> None:
    with atomic(path) as scratch:
        np.savez(scratch, scores=classifier.score(corpus.texts(pool, indices)))  # a zip file has a CRC


def _store_pools(settings: ScaffoldSettings, pools: Sequence[Pool], scores: np.ndarray, folder: Path) -> None:
    try:
        picked = pick(scores, settings.top, settings.tau)
    except UserError as error:
        raise UserError(f"scaffolds in {settings.domain}: {error}") from None
    lengths = np.concatenate([pool.lengths() for pool in pools])
    matched = match_lengths(lengths, picked, settings.seed)
    edges = np.cumsum([len(pool) for pool in pools])[:-1]
    with atomic(folder) as scratch:
        for name, mask in ((SCAFFOLDS, picked), (MATCHED, matched), (ORDINARY, ~picked & ~matched)):
            if mask.any():
                choices = list(zip(pools, map(np.flatnonzero, np.split(mask, edges)), strict=True))
                Pool.select(f"{settings.domain}/{name}", choices, scratch / name)
    note(
        f"Scaffolds: {picked.sum():,} of {len(picked):,} {settings.domain} documents, with scores from "
        f"{scores[picked].min():.10g}. Their natural share is {lengths[picked].sum() / lengths.sum():.3f}. "
        f"Ordinary {settings.domain} is {MATCHED}, which a control arm uses in their place, and {ORDINARY}."
    )
