"""Log-likelihoods of answers. A prompt is read once, however many answers it has."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import UserError
from .attention import Branches, KeysValues
from .batching import batches, common_length, padded, shared_prefixes
from .language_model import LanguageModel


class Question(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]
    family: Hashable = None  # prompts of one family begin alike

    @property
    def length(self) -> int:
        """The context that it takes: an answer's last token is predicted, never read."""
        return len(self.prompt) + max(map(len, self.answers)) - 1


def join(prompt: list[int], wholes: Sequence[list[int]], family: Hashable = None) -> Question:
    """Split the tokens of prompt + answer, for each answer, at the last place that all agree on.

    A token that spans the join so goes with the answer, and all answers follow the same tokens.
    """
    split = common_length([prompt, *(whole[:-1] for whole in wholes)])
    return Question(prompt[:split], [whole[split:] for whole in wholes], family)


def token_nats(logits: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> np.ndarray:
    """The loss of each target, with few rows of logits alive at once."""
    rows = 4096 if hidden.is_cuda else 128  # below MAPPED_FLOATS, for vocabularies up to 65k
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)  # many small ones would fragment the heap
    for piece in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
        losses[piece] = F.cross_entropy(logits(hidden[piece]), targets[piece], reduction="none")
    nats = losses.cpu().double().numpy()
    if not np.isfinite(nats).all():
        raise UserError("the model's loss is not finite: its weights are broken, or overflow their precision")
    return nats


@torch.inference_mode()
def log_likelihoods(
    model: LanguageModel, questions: Sequence[Question], advance: Callable[[float], None] = lambda _: None
) -> list[np.ndarray]:
    """For each question, the log-probability of each answer, in nats."""
    totals = [np.zeros(len(question.answers)) for question in questions]
    windows = [
        (total[chosen], window)
        for total, question in zip(totals, questions, strict=True)
        for chosen, window in _windows(model, question)
    ]
    prompts, families = [window.prompt for _, window in windows], [window.family for _, window in windows]
    for indices, shared, prefix in shared_prefixes(model, prompts, families):
        family = [windows[index] for index in indices]
        lengths = [len(window.prompt) - shared + sum(map(len, window.answers)) for _, window in family]
        for batch in batches(lengths, model.device, shared):
            sums = iter(_score(model, [family[index][1] for index in batch], shared, prefix))
            for index in batch:
                total = family[index][0]
                total += [next(sums) for _ in total]
            advance(len(batch) * len(questions) / len(windows))
    return totals


def _windows(model: LanguageModel, question: Question) -> Iterator[tuple[slice, Question]]:
    """Questions that fit the context and score each token once. A cut keeps half a context or more."""
    if question.length <= model.context:
        yield slice(None), question
        return
    half = model.context // 2
    kept = max(half, model.context + 1 - max(map(len, question.answers)))
    prompt = model.shorten(question.prompt, kept)
    room, stride = model.context + 1 - len(prompt), model.context + 1 - half
    yield slice(None), Question(prompt, [answer[:room] for answer in question.answers])
    for number, answer in enumerate(question.answers):
        for start in range(room, len(answer), stride):
            before = model.shorten(prompt + answer[:start], half)
            yield slice(number, number + 1), Question(before, [answer[start : start + stride]])


def _score(model: LanguageModel, batch: Sequence[Question], shared: int, prefix: KeysValues) -> np.ndarray:
    tokens, positions, branches = [], [], []
    rows: list[int] = []
    places: list[int] = []
    targets: list[int] = []
    starts = []
    for number, (prompt, answers, _) in enumerate(batch):
        row, at = prompt[shared:], list(range(shared, len(prompt)))
        trunk, branch = len(row), [0] * len(row)
        for label, answer in enumerate(answers, 1):
            read = len(answer) - 1
            starts.append(len(targets))
            targets += answer
            rows += [number] * len(answer)
            places += [trunk - 1, *range(len(row), len(row) + read)]
            row += answer[:read]
            at += range(len(prompt), len(prompt) + read)
            branch += [label] * read
        tokens.append(row)
        positions.append(at)
        branches.append(branch)
    device = model.device
    placed = padded(positions, device)
    hidden = model.hidden(
        padded(tokens, device), placed, Branches(prefix, placed, padded(branches, device, -1))
    )
    in_row, at_place, wanted = padded([rows, places, targets], device)
    return -np.add.reduceat(token_nats(model.logits, hidden[in_row, at_place], wanted), starts)
