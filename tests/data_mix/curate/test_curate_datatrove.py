"""Our Gopher rules and MinHash, which are written for speed, against datatrove's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from moemix.data_mix.curate import duplicates, metrics
from moemix.data_mix.curate.documents import Document

pytest.importorskip("datatrove")
pytest.importorskip("regex")

from datatrove.data import Document as Wrapped
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.utils.word_tokenizers import WordTokenizer


class Spaces(WordTokenizer):
    word_tokenize, sent_tokenize, span_tokenize = staticmethod(str.split), None, None


def test_the_signature_picks_the_same_shingles():
    config = MinhashConfig(num_buckets=duplicates.BANDS, hashes_per_bucket=duplicates.ROWS)
    peer = MinhashDedupSignature("memory://unused", config, Spaces())
    shingles = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    pair = shingles[:2500], shingles[500:]
    theirs = np.equal(*(np.array(peer.get_signature(some[:, None]), np.uint64).ravel() for some in pair))
    assert 50 < theirs.sum() < 100
    assert np.equal(*map(duplicates.signature, pair)).tolist() == theirs.tolist()


PEERS = {
    metrics.gopher_quality: GopherQualityFilter(
        min_doc_words=1, max_doc_words=None, max_non_alpha_words_ratio=0.6, language=Spaces()
    ),
    metrics.gopher_repetition: GopherRepetitionFilter(top_n_grams=(), dup_n_grams=(), language=Spaces()),
}
PIECES = [
    "the river ",
    "with those of mine ",
    "a ",
    "2024 ",
    "#",
    "...",
    "- ",
    "unforeseeable",
    "é, ",
    "\n",
    "\n\n",
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join).filter(str.strip))
def test_the_gopher_rules_give_the_same_reason(text):
    for metric, peer in PEERS.items():
        verdict = peer.filter(Wrapped(text, ""))
        assert metric(Document(text, "")) == (
            verdict is not True and f"gopher_{verdict[1].removeprefix('gopher_')}"
        )
