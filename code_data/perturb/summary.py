"""What a perturbation did to a data set."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...common.printing import tallied
from ...common.syntax import LANGUAGES
from .kinds import axes

OUTCOMES = ("changed", "partly changed", "nothing to change", "no code", "unparsed", "failed")


@dataclass(frozen=True)
class Summary:
    kind: str
    counts: Counter[str]  # samples by `outcome` and `language: outcome`, sizes, and each unused `reply: ...`

    @property
    def samples(self) -> int:
        return sum(self.counts[outcome] for outcome in OUTCOMES)

    @property
    def changed(self) -> int:
        return self.counts["changed"] + self.counts["partly changed"]

    @property
    def unused_replies(self) -> dict[str, int]:
        return self._under("reply")

    @property
    def rho(self) -> float | None:
        """The variant's tokens over the original's, prompts included. None without a tokenizer."""
        return self._ratio("tokens")

    def _ratio(self, unit: str) -> float | None:
        before = self.counts[f"{unit} before"]
        return self.counts[f"{unit} after"] / before if before else None

    def _under(self, heading: str) -> dict[str, int]:
        parts = ((key.partition(": "), count) for key, count in sorted(self.counts.items()))
        return {name: count for (first, _, name), count in parts if first == heading}

    def untouched(self) -> str:
        """Each language's samples in which some code stays as it was, and so dilutes the variant."""
        shares = []
        for language in LANGUAGES:
            own = Counter(self._under(language))
            if left := own["unparsed"] + own["failed"] + own["partly changed"]:
                shares.append((left / own.total(), f"{language} {left:,} of {own.total():,}"))
        worst_first = ", ".join(f"{text} ({share:.1%})" for share, text in sorted(shares, reverse=True))
        return worst_first and f"Code left as it was, unparsed or failed: {worst_first}"

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "samples": self.samples,
            "outcomes": {outcome: self.counts[outcome] for outcome in OUTCOMES},
            "languages": {language: own for language in LANGUAGES if (own := self._under(language))},
            "unused_replies": self.unused_replies,
            "byte_ratio": self._ratio("bytes"),
            "rho": self.rho,
            "axes": axes(self.kind, self.rho),
        }

    def __str__(self) -> str:
        about = self.as_json()
        outcomes, unused = tallied(about["outcomes"]), tallied(about["unused_replies"])
        rho = f"ρ = {self.rho:.3f} in tokens" if self.rho is not None else "--tokenizer gives ρ in tokens"
        lines = [
            f"{self.kind}: {self.samples:,} samples: {outcomes or 'none'}",
            self.untouched(),
            unused and f"Replies not used: {unused}",
            f"Size: {about['byte_ratio'] or 0:.3f} of the original in bytes; {rho}",
            "Axes: " + ", ".join(f"{axis} {place}" for axis, place in about["axes"].items() if place),
        ]
        return "\n".join(filter(None, lines))
