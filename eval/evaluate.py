"""Evaluate a model on tasks. Nothing here knows of studies."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from ..common.files import digest
from ..common.progress import progress
from .chat import as_chat
from .generation import Completion, generate, prompt_room
from .grading import chance, check_graders, grade, pass_at_k
from .judge import rate
from .language_model import LanguageModel
from .scores import Scores
from .scoring import Question, join, log_likelihoods
from .settings import EvalSettings
from .tasks.items import Benchmark, Item, load_benchmarks
from .tasks.templates import render

ITEMS_AT_ONCE = 1024  # bounds the memory that tokens take


def evaluate_tasks(model: LanguageModel, settings: EvalSettings) -> list[Scores]:
    benchmarks = load_benchmarks(settings)
    check_graders(benchmarks)
    return [evaluate_benchmark(model, benchmark) for benchmark in benchmarks]


def evaluate_benchmark(model: LanguageModel, benchmark: Benchmark, label: str = "") -> Scores:
    if model.chat:
        model, benchmark = as_chat(model, benchmark)
    task, items = benchmark.task, benchmark.items
    scores = Scores(
        task.name, "task", [item.id for item in items], task.dimension, [item.group for item in items],
        accuracy_name=task.accuracy_name,
    )  # fmt: skip
    label = f"{label} {task.name}".strip()
    cut, fewer = np.zeros(len(items), bool), np.zeros(len(items), bool)

    def fit(part: slice, room: int | None = None) -> list[Question]:
        questions = fit_questions(model, items[part], room)
        fewer[part] |= [each.family != item.shots for each, item in zip(questions, items[part], strict=True)]
        return questions

    if task.has_answers:
        likelihoods = []
        with progress(label, "items", len(items)) as advance:
            for part in _parts(len(items)):
                questions = fit(part)
                likelihoods += log_likelihoods(model, questions, advance)
                cut[part] |= [question.length > model.context for question in questions]
        pairs = list(zip(items, likelihoods, strict=True))
        scores.bits = np.array([-nats[item.right] / math.log(2) for item, nats in pairs])
        scores.bytes = np.array([len(item.answers[item.right].encode()) for item in items])
        if task.choices:
            scores.correct = np.array([_chosen(item, nats) for item, nats in pairs])
    if benchmark.generates:
        scores.responses = []
        with progress(f"{label}, generating", "responses", len(items) * task.samples) as advance:
            for part in _parts(len(items), task.samples):
                prompts = fit(part, prompt_room(model.context, task.max_tokens))
                made = [
                    [
                        Completion(prompt, shots, int(digest([item.prompt, n]), 16))
                        for n in range(task.samples)
                    ]
                    for item, (prompt, _, shots) in zip(items[part], prompts, strict=True)
                ]
                generate(model, list(chain(*made)), task.max_tokens, task.stop, task.temperature, advance)
                scores.responses += [[sample.text for sample in samples] for samples in made]
                cut[part] |= [any(sample.truncated for sample in samples) for samples in made]
        if task.judges:
            requests = [render(task.prompt, item.record) for item in items]  # in no model's prompt format
            scores.ratings = rate(task, requests, [texts[0] for texts in scores.responses])
            scores.correct = np.mean(list(scores.ratings.values()), 0) / 10
        else:
            verdicts = grade(task, items, scores.responses)
            scores.correct = np.array([pass_at_k(len(each), sum(each), task.pass_at) for each in verdicts])
    scores.chance = chance(task, items, scores.responses)
    scores.truncated, scores.fewer_shots = int(cut.sum()), int(fewer.sum())
    return scores


def _parts(items: int, samples: int = 1) -> Iterator[slice]:
    size = max(ITEMS_AT_ONCE // samples, 1)
    return (slice(start, start + size) for start in range(0, items, size))


def fit_questions(model: LanguageModel, items: Sequence[Item], room: int | None = None) -> list[Question]:
    """Each item with as many whole examples as fit, which are its `family`. The first ones go first.

    With `room`, the prompt alone is to fit in that many tokens, and the answers are left out.
    """
    examples = list({shot for item in items for shot in item.shots})
    size = dict(zip(examples, map(len, model.encode(examples)), strict=True)) if examples else {}
    shots = [item.shots for item in items]
    questions: dict[int, Question] = {}
    while waiting := [index for index in range(len(items)) if index not in questions]:
        endings = {index: [""] if room else ["", *items[index].answers] for index in waiting}
        texts = [
            "".join([*shots[index], items[index].prompt, end]) for index in waiting for end in endings[index]
        ]
        encoded = iter(model.encode(texts))
        for index in waiting:
            prompt, *wholes = (model.start + tokens for tokens in islice(encoded, len(endings[index])))
            question = join(prompt, wholes, shots[index]) if wholes else Question(prompt, [[0]], shots[index])
            if not question.prompt:  # the whole prompt merged with an answer, and nothing opens a text
                question = question._replace(prompt=[min(model.ends)])
            excess = question.length - (room or model.context)
            if excess <= 0 or not shots[index]:
                questions[index] = question
            while excess > 0 and shots[index]:
                excess, shots[index] = excess - size[shots[index][0]], shots[index][1:]
    return [questions[index] for index in range(len(items))]


def _chosen(item: Item, nats: np.ndarray) -> float:
    """Whether the likeliest choice, byte for byte, is the right one. A tie shares the credit."""
    per_byte = nats / [len(answer.encode()) for answer in item.answers]
    best = np.flatnonzero(per_byte >= per_byte.max() - 1e-9)
    return float(np.mean([item.answers[index] == item.answers[item.right] for index in best]))
