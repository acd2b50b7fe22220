"""Which experts a model chooses on a fixed probe, and how far two models' choices lie apart.

Shapes: D domains, L layers, T tokens, K choices a token, E experts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import entr, rel_entr

from ..common.arrays import open_arrays
from ..common.files import Unreadable, atomic
from .results import Contrast, RunKey
from .statistics import discovery_alpha, over_seeds


@dataclass(frozen=True)
class Routes:
    choices: np.ndarray  # [L, T, K]
    domains: np.ndarray  # [T], indices into `names`
    fit: np.ndarray  # [T]: the half of the probe on which experts are matched
    names: Sequence[str]
    experts: int

    def save(self, path: Path) -> None:
        with atomic(path) as scratch:
            np.savez(scratch, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Routes":
        with open_arrays(path, Unreadable(f"{path}: is damaged or missing; run `moemix routing`")) as file:
            names, experts = file["names"].tolist(), int(file["experts"])
            return cls(file["choices"], file["domains"], file["fit"], names, experts)

    def counts(self, tokens: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[D, L, E]"""
        shape = (len(self.names), self.experts)
        return np.stack(
            [_tally(shape, self.domains[tokens, None], layer[tokens]) for layer in self.choices], 1
        )

    def coactivation(self) -> np.ndarray:
        """[D, L, E, E]: the tokens that chose both of two experts."""
        pairs = np.zeros((len(self.names), len(self.choices), self.experts, self.experts), np.int64)
        for index, layer in enumerate(self.choices):
            for first, second in combinations(layer.T, 2):
                pairs[:, index] += _tally(pairs[:, index].shape, self.domains, first, second)
        return pairs + pairs.swapaxes(2, 3)


def _tally(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    cells = np.ravel_multi_index(indices, shape).ravel()
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)


def shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=-1, keepdims=True)


def specialisation(counts: np.ndarray) -> np.ndarray:
    """[D, L]: bits of KL divergence from the average domain. Their mean is the mutual information."""
    own = shares(counts)
    return rel_entr(own, own.mean(axis=0)).sum(axis=-1).clip(0) / np.log(2)


def _load_statistics(counts: np.ndarray) -> dict[str, Any]:
    return {
        "counts": counts.tolist(),
        "entropy": (entr(shares(counts)).sum(axis=-1) / np.log(2)).tolist(),
        "imbalance": (shares(counts).max(axis=-1) * counts.shape[-1]).tolist(),
        "dead_experts": (counts == 0).sum(axis=-1).tolist(),
    }


def summarise(routes: Routes) -> dict[str, Any]:
    """A run's routing.json. Each list has one entry for each layer."""
    counts = routes.counts()
    columns = zip(routes.names, counts, specialisation(counts), routes.coactivation(), strict=True)
    return {
        "experts": routes.experts,
        "top_k": routes.choices.shape[2],
        "tokens": len(routes.domains),
        **_load_statistics(counts.sum(axis=0)),
        "specialisation": specialisation(counts).mean(axis=0).tolist(),
        "domains": {
            name: _load_statistics(own) | {"specialisation": bits.tolist(), "coactivation": pairs.tolist()}
            for name, own, bits, pairs in columns
        },
    }


def match_experts(routes: Routes, target: Routes) -> Routes:
    """Renumber each layer's experts to share the most tokens with `target`'s, on the fitting half."""
    renumbered = np.empty_like(routes.choices)
    shape = (2, routes.experts, routes.experts)
    for index, (own, other) in enumerate(zip(routes.choices, target.choices, strict=True)):
        rest, fit = _tally(shape, routes.fit[:, None, None], own[:, :, None], other[:, None, :])
        # The other half only breaks ties, as between two experts that the fitting half never uses.
        _, numbers = linear_sum_assignment(fit * (rest.sum() + 1) + rest, maximize=True)
        renumbered[index] = numbers[own]
    return Routes(renumbered, routes.domains, routes.fit, routes.names, routes.experts)


def divergence(routes: Routes, target: Routes) -> tuple[np.ndarray, np.ndarray]:
    """[D, L] twice: Jensen-Shannon divergence in bits, and the share of choices that went elsewhere.

    Both are measured on the half of the probe that the matching was not fitted to.
    """
    routes, test = match_experts(routes, target), ~routes.fit
    own, other = shares(routes.counts(test)), shares(target.counts(test))
    middle = (own + other) / 2
    bits = (rel_entr(own, middle) + rel_entr(other, middle)).sum(axis=-1).clip(0) / (2 * np.log(2))
    domains, top_k = routes.domains[test], routes.choices.shape[2]
    kept = [
        np.bincount(domains, (mine[test, :, None] == theirs[test, None, :]).sum(axis=(1, 2)))
        for mine, theirs in zip(routes.choices, target.choices, strict=True)
    ]
    return bits, 1 - np.transpose(kept / (top_k * np.bincount(domains)))


def compare_routing(runs: Mapping[RunKey, Routes], contrasts: Sequence[Contrast]) -> list[dict[str, Any]]:
    """A row for each model, contrast and domain, with its excess over the null contrast if there is one."""
    null = next((contrast for contrast in contrasts if contrast.null), None)
    rows, tested = [], []
    for model in dict.fromkeys(key.model for key in runs):
        found = {
            contrast: {
                seed: divergence(
                    runs[RunKey(model, contrast.arm, seed)], runs[RunKey(model, contrast.baseline, seed)]
                )
                for seed in contrast.seeds(runs, model)
            }
            for contrast in contrasts
        }
        names = next(routes.names for key, routes in runs.items() if key.model == model)
        noise = found[null] if null else {}
        for contrast, by_seed in found.items():
            for index, domain in enumerate(names if by_seed else ()):
                bits, moved = np.mean(list(by_seed.values()), axis=0)[:, index]
                row = {
                    "model": model, "arm": contrast.arm, "baseline": contrast.baseline, "domain": domain,
                    "null": contrast.null, "seeds": list(by_seed), "divergence": float(bits.mean()),
                    "by_layer": bits.tolist(), "rerouted": float(moved.mean()),
                    "excess": None, "low": None, "high": None, "verdict": "inconclusive",
                }  # fmt: skip
                rows.append(row)
                if not contrast.null and (seeds := [seed for seed in by_seed if seed in noise]):
                    excess = over_seeds(
                        np.array([(by_seed[s][0] - noise[s][0])[index].mean() for s in seeds])
                    )
                    row["excess"] = excess.mean
                    if excess.testable:
                        tested.append((row, excess))
    alpha = discovery_alpha([excess.p_value() for _, excess in tested])
    for row, excess in tested:
        low, high = excess.mean - excess.half_width(alpha), excess.mean + excess.half_width(alpha)
        row.update(
            low=low, high=high, verdict="moved" if low > 0 else "below null" if high < 0 else "inconclusive"
        )
    return rows


def expert_use(runs: Mapping[RunKey, Routes]) -> list[dict[str, Any]]:
    """A row for each model and arm, of means over its seeds and layers."""
    arms = defaultdict(list)
    for key, routes in runs.items():
        arms[key.model, key.arm, tuple(routes.names)].append(routes.counts())
    rows = []
    for (model, arm, names), seeds in arms.items():
        load = _load_statistics(np.sum(seeds, axis=1))
        bits = np.mean([specialisation(counts) for counts in seeds], axis=(0, 2))
        rows.append(
            {"model": model, "arm": arm}
            | {name: float(np.mean(load[name])) for name in ("entropy", "imbalance", "dead_experts")}
            | {"specialisation": dict(zip(names, bits.tolist(), strict=True))}
        )
    return rows
