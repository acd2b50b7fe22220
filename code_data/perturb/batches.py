"""Perturb a stream of records, in order: by rule over processes, or through a language model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, tee
from typing import TYPE_CHECKING, Any

from ...common.records import Record
from ...common.workers import batched
from . import generated
from .rules import perturb_samples
from .samples import Rewrite, Sample, Snippet

if TYPE_CHECKING:
    from ...common.llm import LLM

Batch = tuple[list[dict[str, Any]], Counter[str]]  # the new records, and what was done
BATCH_BYTES = 2**19
SWAP_BYTES = 2**22  # `swap-comments-global` swaps within a batch of this size


@dataclass(frozen=True)
class Job:
    """`count_tokens` goes to other processes, so it must be picklable."""

    kind: str
    count_tokens: Callable[[list[str]], int] | None = None
    seed: int = 0
    language: str | None = None

    @property
    def batch_bytes(self) -> int:
        return SWAP_BYTES if self.kind == "swap-comments-global" else BATCH_BYTES

    def sample(self, record: Record) -> Sample:
        return Sample(record, self.language)


def even_batches(records: Iterable[Record], size: int) -> Iterator[list[Record]]:
    """Lists of about `size` characters. A short last one joins the one before it."""
    for batch, following in pairwise(chain(batched(records, size, _characters), [[]])):
        if sum(map(_characters, following)) < size / 2:
            yield batch + following
            return
        yield batch


def _characters(record: Record) -> int:
    return sum(len(str(value)) for value in record.fields.values())


def by_rule(job: Job, records: Sequence[Record]) -> Batch:
    samples, read = tee(map(job.sample, records))  # one at a time, so each finds its tree still cached
    pieces = ([(snippet.code, snippet.language) for snippet in sample.code] for sample in read)
    results = [
        ["unparsed" if code is None else Rewrite(code) for code in codes]
        for codes in perturb_samples(job.kind, pieces, job.seed)
    ]
    return _assemble(job, samples, results)


def prompts(job: Job, samples: Iterable[Sample]) -> Iterator[str]:
    for sample in samples:
        for snippet in sample.code:
            if generated.can_check(job.kind, snippet):
                yield generated.prompt(job.kind, snippet)


def by_model(job: Job, records: Iterable[Record], llm: "LLM") -> Iterator[Batch]:
    """A batch for each record."""
    asked, answered = tee(map(job.sample, records))
    replies = llm.map(prompts(job, asked))

    def result(snippet: Snippet) -> Rewrite | str:
        if not generated.can_check(job.kind, snippet):
            return "unparsed"
        reply = next(replies)
        return generated.read_reply(job.kind, snippet, reply.text) if reply.ok else reply.failure

    for sample in answered:
        yield _assemble(job, [sample], [[result(snippet) for snippet in sample.code]])
    next(replies, None)  # where the client says that the server never answered


def _assemble(job: Job, samples: Iterable[Sample], results: Sequence[Sequence[Rewrite | str]]) -> Batch:
    """Each snippet's result is its rewrite, or the reason why it stays as it is."""
    records, counts = [], Counter[str]()
    texts: dict[str, list[str]] = {"before": [], "after": [], "same": []}
    for sample, own in zip(samples, results, strict=True):
        new = sample.texts_with([result if isinstance(result, Rewrite) else None for result in own])
        faults = [result for result in own if isinstance(result, str)]
        counts.update(f"reply: {fault}" for fault in faults if fault != "unparsed")
        if new != sample.texts:
            outcome = "partly changed" if faults else "changed"
            texts["before"] += sample.texts
            texts["after"] += new
        else:
            fault = "unparsed" if set(faults) == {"unparsed"} else "failed"
            outcome = fault if faults else "nothing to change" if own else "no code"
            texts["same"] += new
        counts.update([outcome, *(f"{snippet.language}: {outcome}" for snippet in sample.code[:1])])
        texts["same"] += sample.prompts
        records.append(sample.fields_with(new))
    for unit, measure in (("bytes", _count_bytes), ("tokens", job.count_tokens)):
        if measure:
            same = measure(texts["same"])
            counts.update({f"{unit} {when}": same + measure(texts[when]) for when in ("before", "after")})
    return records, counts


def _count_bytes(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)
