"""Each property of the mixture, checked by listing every position of small runs."""

import tracemalloc
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.data_mix.arms import Arm, arm_weights, normalised
from moemix.data_mix.mixture import Budget, Mixture
from moemix.data_mix.pool import ENTRY, Pool, token_hashes
from moemix.data_mix.totals import Shares, arm_totals, by_domain, reference_totals

SEQ_LEN = 4
thorough = settings(max_examples=150)


@dataclass(frozen=True)
class Unread:
    """All that the order needs to know of a pool."""

    name: str
    tokens: int
    fingerprint = "content"

    @property
    def domain(self):
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Case:
    weights: dict  # by domain
    sizes: dict  # by pool, in samples
    samples: int
    trunk: int = 0
    arm: Arm = Arm()  # noqa: RUF009
    split: dict | None = None  # the arm's weights of some pools; the others go by size
    seed: int = 0
    simulated: int | None = None

    def reference(self):
        return replace(self, arm=Arm(), split=None)

    def shares(self):
        pools = self.sizes | (self.split or {})
        splits = {d: normalised({p: w for p, w in pools.items() if p[0] == d}) for d in self.weights}
        return Shares(arm_weights(self.weights, self.arm), splits)

    def mixture(self):
        pools = [Unread(name, size * SEQ_LEN + 1) for name, size in self.sizes.items()]
        budget = Budget(self.samples, SEQ_LEN, self.trunk, self.simulated)
        return Mixture(pools, budget, self.reference().shares(), self.shares(), self.arm, self.seed)

    def order(self):
        mixture = self.mixture()
        return [
            (mixture.pools[pool].name, window) for pool, window in map(mixture.sample, range(self.samples))
        ]


@st.composite
def cases(draw, sizes=(1, 60)):
    """Arms of every kind. With the default sizes, most pools repeat."""
    weights = {domain: draw(st.integers(0, 9)) for domain in "abcde"[: draw(st.integers(1, 5))]}
    weights["a"] += 1
    pools = {f"{d}/{n}": draw(st.integers(*sizes)) for d in weights for n in range(draw(st.integers(1, 3)))}
    roles = {
        d: draw(st.sampled_from(["", "", "", "drop", "drop", "hold", "weights", "fill"])) for d in weights
    }
    split = {pool: draw(st.integers(pool[-1] == "0", 5)) for pool in pools if pool[0] == "a"}
    samples = draw(st.integers(50, 400))
    try:
        arm = Arm(
            drop=[d for d in roles if roles[d] == "drop"],
            hold=[d for d in roles if roles[d] == "hold"],
            weights={d: draw(st.integers(0, 60)) / 100 for d in roles if roles[d] == "weights"},
            fill={d: draw(st.integers(1, 3)) for d in roles if roles[d] == "fill"},
        )
        arm_weights(weights, arm)
    except ValueError:
        assume(False)
    trunk = draw(st.just(0) | st.integers(1, samples - 1))
    return Case(
        weights, pools, samples, trunk, arm, draw(st.sampled_from([None, split])), draw(st.integers(0, 99))
    )


def pool_counts(order):
    return Counter(pool for pool, _ in order)


def domain_counts(order):
    return Counter(pool[0] for pool, _ in order)


def windows(order, pool):
    return [window for name, window in order if name == pool]


def in_whole_epochs(drawn, size):
    epochs = [drawn[start : start + size] for start in range(0, len(drawn), size)]
    return all(len(set(epoch)) == len(epoch) and max(epoch) < size for epoch in epochs)


@thorough
@given(cases())
def test_totals_are_exact_in_each_phase(case):
    order, reference, mixture = case.order(), case.reference().order(), case.mixture()
    assert [pool_counts(order)[pool.name] for pool in mixture.pools] == mixture.totals
    assert order[: case.trunk] == reference[: case.trunk]
    for phase, shares in (
        (order[: case.trunk], case.reference().shares()),
        (order[case.trunk :], case.shares()),
    ):
        domains, pools = domain_counts(phase), pool_counts(phase)
        for domain, share in shares.domains.items():
            assert abs(domains[domain] - share * len(phase)) <= (max(len(case.arm.hold), 1) if share else 0)
            for pool, part in shares.pools[domain].items():
                assert abs(pools[pool] - part * domains[domain]) < 1
    for domain in case.arm.hold:
        assert domain_counts(order)[domain] == domain_counts(reference)[domain]


def test_held_domains_stay_exact_when_their_rounding_adds_up():
    weights = {"a": 1, **dict.fromkeys("bcdefghi", 1.5)}
    case = Case(weights, dict.fromkeys(weights, 9), 13)
    shares = case.shares()
    paired = reference_totals(shares, 13, {})
    for hold, drop in (("bcde", "fghi"), ("fghi", "bcde")):
        arm = replace(case, arm=Arm(hold=list(hold), drop=list(drop)))
        totals = by_domain(arm_totals(arm.shares(), hold, shares, paired, {}))
        assert sum(totals.values()) == 13
        assert [totals[name] for name in hold + drop] == [by_domain(paired)[name] for name in hold] + [0] * 4


def test_fill_leaves_the_other_domains_alone():
    case = Case({"a": 5, "b": 3, "c": 2}, dict.fromkeys("abc", 99), 0, arm=Arm(drop=["b"], fill={"a": 1}))
    for samples in range(1, 40):
        arm, reference = (replace(c, samples=samples).mixture().totals for c in (case, case.reference()))
        assert arm == [reference[0] + reference[1], 0, reference[2]]


@thorough
@given(cases())
def test_a_pool_keeps_all_the_positions_and_samples_that_its_total_allows(case):
    order, reference = case.order(), case.reference().order()
    kept = pool_counts(new for new, old in zip(order, reference, strict=True) if new[0] == old[0])
    assert kept == pool_counts(order) & pool_counts(reference)
    for pool, size in case.sizes.items():
        new, old = Counter(windows(order, pool)), Counter(windows(reference, pool))
        assert (new & old).total() == min(new.total(), old.total())
        if new.total() >= old.total() or old.total() <= size:
            assert all(a == b for a, b in zip(order, reference, strict=True) if a[0] == b[0] == pool)


@given(cases(sizes=(400, 900)))
def test_within_one_epoch_refills_are_new_and_kept_positions_are_unchanged(case):
    order, reference = case.order(), case.reference().order()
    assert len(set(order)) == len(order)
    for new, old in zip(order, reference, strict=True):
        assert new == old if new[0] == old[0] else new not in reference


def test_a_pool_that_shrinks_from_just_over_an_epoch_stays_paired_through_the_first():
    case = Case({"a": 1, "b": 1}, {"a": 100, "b": 999}, 220, arm=Arm(weights={"a": 0.25}))
    pairs = [
        (new, old) for new, old in zip(case.order(), case.reference().order(), strict=True) if new[0] == "a"
    ]
    assert len(pairs) == 55
    assert all(new == old for new, old in pairs[:50])


@thorough
@given(cases(), st.integers(0, 1))
def test_no_sample_repeats_before_the_others_are_used(case, reshuffle):
    case = replace(case, arm=case.arm.model_copy(update={"reshuffle": reshuffle}))
    order, reference = case.order(), case.reference().order()
    for pool, size in case.sizes.items():
        drawn = windows(order, pool)
        assert in_whole_epochs(windows(reference, pool), size)
        if len(drawn) <= pool_counts(reference)[pool]:
            assert in_whole_epochs(drawn, size)
        counts = np.bincount(np.array(drawn, int), minlength=size)
        assert len(counts) == size
        assert counts.max() - counts.min() <= 1


@given(cases())
def test_every_pool_and_its_kept_positions_are_spread_evenly(case):
    case = replace(case, samples=2000, trunk=0)
    new, old = (np.array([pool for pool, _ in c.order()]) for c in (case, case.reference()))
    for pool in case.sizes:
        for found in (old == pool, new == pool, (new == pool) & (old == pool)):
            assert np.abs((found - found.mean()).cumsum()).max() < 5


@given(cases())
def test_the_order_in_which_names_are_written_changes_nothing(case):
    def backwards(named):
        return dict(reversed(named.items()))

    arm = case.arm
    other = replace(
        case,
        weights=backwards(case.weights) | {"0": 0},  # nor does a domain of no weight
        sizes=backwards(case.sizes) | {"0": 5},
        arm=Arm(
            drop=arm.drop[::-1], hold=arm.hold[::-1], weights=backwards(arm.weights), fill=backwards(arm.fill)
        ),
    )
    assert other.order() == case.order()
    assert other.mixture().identity(case.samples) == case.mixture().identity(case.samples)


@thorough
@given(cases())
def test_a_split_inside_one_domain_leaves_the_others_alone(case):
    def others(order):
        return [None if pool[0] == "a" else (pool, window) for pool, window in order]

    reference = case.reference().order()
    assert others(replace(case, arm=Arm()).order()) == others(reference)
    # So does the reference's own split, such as another threshold for scaffolds.
    assert others(replace(case.reference(), sizes=case.sizes | {"a/0": 77}).order()) == others(reference)
    if domain_counts(case.order())["a"] > domain_counts(reference)["a"]:
        assert others(case.order()) == others(replace(case, split=None).order())


def test_a_reshuffle_has_the_same_totals_and_trunk_in_another_order():
    case = Case({"a": 5, "b": 3}, {"a": 900, "b": 900}, 400, trunk=200)
    order = case.order()
    first, second = (replace(case, arm=Arm(reshuffle=number)).order() for number in (1, 2))
    assert first[:200] == order[:200]
    assert pool_counts(first) == pool_counts(order)
    for other in (order, second):
        assert sum(a == b for a, b in zip(first[200:], other[200:], strict=True)) < 5


def test_seeds_pools_and_epochs_have_their_own_shuffles():
    case = Case({"a": 1, "b": 1}, {"a": 50, "b": 50}, 200)
    orders = [windows(replace(case, seed=seed).order(), pool) for seed, pool in product((0, 1), "ab")]
    assert len({tuple(order[start : start + 50]) for order in orders for start in (0, 50)}) == 8


def test_the_identity_changes_exactly_when_the_order_does():
    base = Case({"a": 5, "b": 3, "c": 2}, {"a/0": 40, "a/1": 40, "b": 90, "c": 90}, 100, trunk=40)
    arms = [Arm(), Arm(hold=["c"]), Arm(reshuffle=1), Arm(drop=["b"]), Arm(weights={"b": 0})]
    variants = [replace(base, arm=arm) for arm in arms] + [
        replace(base, split={"a/0": 1}),
        replace(base, seed=1),
        replace(base, weights={"a": 50, "b": 30, "c": 20}),
        replace(base, weights={"a": 5, "b": 5, "c": 2}, arm=Arm(drop=["b"])),
        replace(base, sizes=base.sizes | {"c": 150}),
        replace(base, simulated=800),
    ]
    seen = [(case.order(), case.mixture()) for case in variants]
    for ((order, mixture), (other_order, other)), samples in product(combinations(seen, 2), (40, 100)):
        assert (mixture.identity(samples) == other.identity(samples)) == (
            order[:samples] == other_order[:samples]
        )


def test_a_domain_of_weight_1e_5_gets_its_share():
    case = Case({"a": 0.6, "b": 0.39999, "c": 1e-5}, dict.fromkeys("abc", 10**6), 300_000, trunk=150_000)
    found = [position for position, (pool, _) in enumerate(case.order()) if pool == "c"]
    assert len(found) == 3
    assert found[0] < 150_000 <= found[-1]


@pytest.mark.parametrize("trunk", [0, 61])
def test_a_budget_of_exactly_one_epoch_has_every_sample_once(trunk):
    sizes = {"a": 57, "b/0": 30, "b/1": 13}
    case = Case({"a": 57, "b": 43}, sizes, 100, trunk)
    assert sorted(case.order()) == [(pool, window) for pool, size in sizes.items() for window in range(size)]


def test_a_proxy_repeats_an_unbiased_subset_as_the_full_run_would():
    full = Case({"a": 1, "b": 1}, {"a": 200, "b": 5000}, 1000)
    proxy = replace(full, samples=100, simulated=1000 * SEQ_LEN)
    for case in (full, proxy):
        account = case.mixture().account(case.mixture().totals)
        assert [line["epochs"] for line in account["domains"].values()] == [2.5, 0.1]
    subset = set(windows(proxy.order(), "a"))
    assert len(subset) == 20
    for arm in (Arm(drop=["b"]), Arm(reshuffle=1)):
        assert set(windows(replace(proxy, arm=arm).order(), "a")) == subset
    picked = [w for seed in range(100) for w in set(windows(replace(proxy, seed=seed).order(), "a"))]
    assert np.bincount(np.array(picked) // 50) == pytest.approx([500] * 4, rel=0.15)


def test_nothing_grows_with_the_budget():
    samples = 10**13 // 256
    case = Case(
        {"a": 5, "b": 3, "c": 2}, dict.fromkeys("abc", samples), samples, samples // 3, Arm(drop=["b"])
    )
    tracemalloc.start()
    mixture = case.mixture()
    last = [mixture.sample(position) for position in range(samples - 700, samples)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(set(last)) == 700
    assert pool_counts(last) == pytest.approx({0: 500, 2: 200}, abs=3)
    assert case.mixture().sample(np.int64(samples - 1)) == last[-1]
    with pytest.raises(IndexError):
        mixture.sample(samples)


def test_a_pool_shorter_than_a_sequence_is_refused_only_when_read():
    pools, whole = [Unread("a", 99), Unread("b", SEQ_LEN - 1)], {"a": {"a": 1}, "b": {"b": 1}}
    both, first = (Shares({"a": 1 - share, "b": share}, whole) for share in (Fraction(1, 2), Fraction(0)))
    assert Mixture(pools, Budget(10, SEQ_LEN), both, first, Arm(), 0).totals == [10, 0]
    with pytest.raises(UserError, match="b has 3 training tokens, too few for one sequence of 4"):
        Mixture(pools, Budget(10, SEQ_LEN), both, both, Arm(), 0)


@given(st.lists(st.integers(1, 12), min_size=4, max_size=20))
def test_batches_hold_the_stream_and_each_eos_opens_a_document(tmp_path_factory, lengths):
    folder, eos = tmp_path_factory.mktemp("pool"), 0
    stream = 70_000 + np.arange(sum(lengths), dtype=np.int32)
    stream[np.cumsum(lengths) - 1] = eos
    stream.tofile(folder / "tokens.bin")
    entries = np.zeros(len(lengths), ENTRY)
    entries["length"] = entries["stored"] = lengths
    entries["start"] = np.cumsum(lengths) - lengths
    entries["hash"] = token_hashes(stream, entries["start"], np.cumsum(lengths) - 1)
    pool = Pool.write("b", eos, [(folder / "tokens.bin", "int32")], [entries], folder / "b")
    size = len(stream) // SEQ_LEN
    shares = Case({"a": 0, "b": 1}, {"a": 1, "b": 1}, size).shares()
    mixture = Mixture([pool, Unread("a", 0)], Budget(size, SEQ_LEN), shares, shares, Arm(), 0)

    batch = mixture.batch(0, size)
    assert (batch.tokens.dtype, batch.documents.dtype) == (np.int64, np.int32)
    assert batch.pools.tolist() == batch.domains.tolist() == [1] * size
    for position, (tokens, documents) in enumerate(zip(batch.tokens, batch.documents, strict=True)):
        start = mixture.sample(position)[1] * SEQ_LEN
        assert tokens.tolist() == stream.take(range(start, start + SEQ_LEN + 1), mode="wrap").tolist()
        assert documents.tolist() == [0, *np.cumsum(tokens[1:-1] == eos)]
    ranks = mixture.batch(0, size // 2), mixture.batch(size // 2, size - size // 2)
    for whole, *parts in zip(batch, *ranks, strict=True):
        assert np.array_equal(whole, np.concatenate(parts))
