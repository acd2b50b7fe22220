"""Scoring and generation against the plainest way to do each: one whole sequence at a time."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.eval.evaluate import evaluate_tasks, fit_questions
from moemix.eval.generation import Completion, generate
from moemix.eval.held_out import score_documents
from moemix.eval.hugging_face import from_hf, load_hf_model
from moemix.eval.language_model import from_network
from moemix.eval.scores import Scores
from moemix.eval.scoring import Question, log_likelihoods
from moemix.eval.settings import EvalSettings
from moemix.eval.tasks.items import load_items
from moemix.model.config import ModelConfig
from moemix.model.export import export_hf
from moemix.model.network import Transformer
from moemix.model.ops import choose_ops
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MERGES = [("a", "b"), (":", "x"), ("Ġ", "y")]
VOCAB = 257 + len(MERGES)
CONTEXT = 64


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    pieces = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path


def build(device="cpu", precision="fp32"):
    # Large weights make each token depend on those before it.
    config = ModelConfig(
        hidden=32, heads=4, kv_heads=2, head_size=16, experts=4, expert_width=32, init_std=0.3
    )
    with torch.device(device):
        network = Transformer(config, VOCAB, choose_ops(device, precision, "reference", config))
    network.initialize(0)
    return network.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def network():
    return build()


@pytest.fixture(scope="module")
def model(network, tokenizer_file):
    return from_network(network, tokenizer_file, 0, CONTEXT)


def plain_logits(network, tokens):
    return network.logits(network.hidden(torch.tensor([tokens]))[0])[0]


def plain_likelihood(network, prompt, answer):
    log_probs = plain_logits(network, prompt + answer[:-1])[-len(answer) :].log_softmax(-1)
    return log_probs[range(len(answer)), answer].sum().item()


def plain_greedy(network, prompt, count, ends=(0,)):
    made = []
    while (
        len(made) < count and (token := plain_logits(network, prompt + made)[-1].argmax().item()) not in ends
    ):
        made.append(token)
    return made


def uniform(model):
    return replace(model, logits=lambda hidden: torch.zeros(len(hidden), VOCAB))


def task_of(folder, records, **task):
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, records)))
    return {"name": "own", "source": str(folder / "items.jsonl"), "prompt": "{{q}}", **task}


def tokens(most, least=1):
    return st.lists(st.integers(1, VOCAB - 1), min_size=least, max_size=most)


@settings(max_examples=25)
@given(
    st.lists(tokens(20, 0), min_size=2, max_size=2),
    st.lists(
        st.tuples(st.integers(0, 1), tokens(20), st.lists(tokens(12), min_size=1, max_size=4)), max_size=12
    ),
)
def test_shared_prefixes_and_branches_change_no_likelihood(network, model, prefixes, drawn):
    questions = [Question(prefixes[family] + own, answers, family) for family, own, answers in drawn]
    for question, found in zip(questions, log_likelihoods(model, questions), strict=True):
        expected = [plain_likelihood(network, question.prompt, answer) for answer in question.answers]
        assert found == pytest.approx(expected, abs=2e-3)


def test_a_shared_prefix_and_a_prompt_are_read_once(model):
    read = []
    counting = replace(
        model, hidden=lambda given, *rest: read.append(given.numel()) or model.hidden(given, *rest)
    )
    log_likelihoods(
        counting, [Question([7] * 40 + [first, 2], [[3, 4], [5, 6]], "same") for first in range(10)]
    )
    assert sum(read) == 40 + 10 * (2 + 2)


@settings(max_examples=25)
@given(st.integers(1, 200), st.lists(st.integers(1, 200), min_size=1, max_size=3))
def test_past_the_context_each_token_is_scored_once_and_no_position_is_new(model, prompt, answers):
    def hidden(given, positions, attend):
        assert positions.max() < CONTEXT
        return model.hidden(given, positions, attend)

    question = Question([0] + [5] * (prompt - 1), [[6] * length for length in answers])
    (found,) = log_likelihoods(replace(uniform(model), hidden=hidden), [question])
    assert -found / math.log(VOCAB) == pytest.approx(answers, rel=1e-5)


def test_a_long_prompt_keeps_its_opening_token_and_its_end(network, model):
    prompt, answer = [0, *range(1, 100)], [9, 8, 7]
    (found,) = log_likelihoods(model, [Question(prompt, [answer])])
    assert found[0] == pytest.approx(plain_likelihood(network, [0, *prompt[-61:]], answer), abs=1e-3)


def test_a_token_that_spans_the_join_is_scored_once(network, model, tmp_path):
    task = task_of(tmp_path, [{"q": "Q:", "a": "xé"}], answer="{{a}}", separator="")
    (scores,) = evaluate_tasks(model, EvalSettings(tasks=[task]))
    whole = model.encode(["Q:xé"])[0]
    assert model.decode(whole[1:2]) == ":x"
    assert scores.bytes.tolist() == [3]
    assert scores.bits[0] * math.log(2) == pytest.approx(
        -plain_likelihood(network, [0, whole[0]], whole[1:]), abs=1e-3
    )


def test_choices_follow_the_same_tokens_when_only_one_joins_the_prompt(model, tmp_path):
    task = task_of(tmp_path, [{"q": "Q:", "c": ["x", "z"]}], choices="{{c}}", label="0", separator="")
    (question,) = fit_questions(model, load_items(EvalSettings(tasks=[task]).tasks[0]))
    assert [model.decode(part) for part in (question.prompt, *question.answers)] == ["Q", ":x", ":z"]


def test_choice_accuracy_is_by_likelihood_per_byte_and_ties_share(network, model, tmp_path):
    records = [{"q": f"{n}?", "c": ["k", "mnmn", "éé"], "l": n % 3, "g": n % 2} for n in range(12)]
    task = task_of(tmp_path, records, choices="{{c}}", label="{{l}}", group="{{g}}")
    (scores,) = evaluate_tasks(model, EvalSettings(tasks=[task]))
    expected = []
    for record in records:
        prompt, *answers = model.encode([record["q"], *(f" {choice}" for choice in record["c"])])
        per_byte = [plain_likelihood(network, [0, *prompt], answer) / len(answer) for answer in answers]
        expected.append(np.argmax(per_byte) == record["l"])
    assert 0 < sum(expected) < 12
    assert scores.correct.tolist() == expected
    assert scores.metrics("1")["own/accuracy"] == np.mean(expected[1::2])
    assert scores.mean_chance() == pytest.approx(1 / 3)

    task = task_of(tmp_path, [{"q": "?", "c": ["k", "m"]}], choices="{{c}}", label="A")
    assert evaluate_tasks(uniform(model), EvalSettings(tasks=[task]))[0].correct.tolist() == [0.5]


def test_examples_are_dropped_whole_before_an_item_is_cut_and_both_are_counted(model, tmp_path):
    (tmp_path / "shots.jsonl").write_text(
        "\n".join(json.dumps({"q": letter * 10, "a": "1"}) for letter in "cde")
    )
    records = [{"q": "q" * length, "a": "2"} for length in (5, 40, 100)]
    task = task_of(tmp_path, records, answer="{{a}}", shots=3, shots_source=str(tmp_path / "shots.jsonl"))
    chosen = EvalSettings(tasks=[task])
    prompts = [model.decode(each.prompt) for each in fit_questions(model, load_items(chosen.tasks[0]))]
    c, d, e = (f"{letter * 10} 1\n\n" for letter in "cde")
    assert prompts == [c + d + e + "q" * 5, e + "q" * 40, "q" * 100]
    (scores,) = evaluate_tasks(model, chosen)
    assert (scores.fewer_shots, scores.truncated) == (2, 1)


@settings(max_examples=10)
@given(tokens(12, 0), st.lists(tokens(20), min_size=1, max_size=9))
def test_batched_generation_is_greedy_decoding_while_rows_finish_at_different_times(
    network, model, prefix, own
):
    ends = frozenset(range(0, VOCAB, 6))
    completions = [Completion(prefix + prompt) for prompt in own]
    generate(replace(model, ends=ends), completions, 10)
    assert [each.tokens for each in completions] == [plain_greedy(network, prefix + p, 10, ends) for p in own]


def scripted(model, text):
    """A model that writes `text`, whatever its prompt."""
    script = iter(model.encode([text])[0])
    return replace(model, logits=lambda hidden: torch.eye(VOCAB)[next(script, 0)].expand(len(hidden), -1))


@pytest.mark.parametrize(("stop", "text", "steps"), [(["问题"], "one, two", 14), (["题", ", t"], "one", 6)])
def test_generation_ends_at_the_first_stop_string_even_across_tokens(model, stop, text, steps):
    completion = Completion([0, 5])
    generate(scripted(model, "one, two问题 three"), [completion], 30, stop)
    assert (completion.text, len(completion.tokens), completion.truncated) == (text, steps, False)


def test_generation_stays_inside_the_context_and_says_so(model):
    long, short = Completion([0] + [5] * 100), Completion([0] + [5] * 19)
    generate(replace(model, ends=frozenset()), [long, short], 200)
    assert (len(long.prompt), len(long.tokens), len(short.tokens)) == (32, 33, 45)
    assert long.truncated and short.truncated


def test_samples_follow_the_distribution_and_not_the_batch(network, model):
    endless = replace(model, ends=frozenset())
    many = [Completion([0, 5, 6], seed=seed) for seed in range(1000)]
    generate(endless, many, 2, temperature=0.7)
    expected = (plain_logits(network, [0, 5, 6])[-1] / 0.7).softmax(-1).numpy()
    assert np.bincount([each.tokens[0] for each in many], minlength=VOCAB) / 1000 == pytest.approx(
        expected, abs=0.04
    )
    generate(endless, [alone := Completion([0, 5, 6], seed=500)], 2, temperature=0.7)
    assert alone.tokens == many[500].tokens


def test_generated_answers_are_graded_and_stored(model, tmp_path):
    task = task_of(tmp_path, [{"q": "?", "a": a} for a in ("Yes", "no")], answer="{{a}}", grader="exact")
    chosen = EvalSettings(tasks=[task | {"answer": None, "gold": "{{a}}"}])
    evaluate_tasks(scripted(model, " yes.\n\nmore"), chosen)[0].save(tmp_path / "scores.json")
    scores = Scores.load(tmp_path / "scores.json")
    assert (scores.responses, scores.correct.tolist()) == ([[" yes."], [" yes."]], [1, 0])
    assert [*scores.metrics(), "dimension[other]/accuracy"] == chosen.metrics()


@settings(max_examples=15)
@given(st.lists(tokens(40, 0), min_size=1, max_size=6))
def test_held_out_text_is_scored_once_in_windows_from_eos(network, texts):
    sizes = np.arange(len(texts)) + 1
    scores = score_documents(network, "web", [np.array([*text, 0]) for text in texts], sizes, 16)
    nats = [
        -sum(
            plain_likelihood(network, [[0, *text][at]], text[at : at + 16]) for at in range(0, len(text), 16)
        )
        for text in texts
    ]
    assert scores.bits * math.log(2) == pytest.approx(nats, abs=2e-3)
    assert scores.metrics() == {"bpb/web": pytest.approx(sum(nats) / math.log(2) / sizes.sum(), rel=1e-4)}


def test_a_vanishing_temperature_is_greedy(network, model):
    generate(model, [completion := Completion([0, 5, 6])], 3, temperature=1e-50)
    assert completion.tokens == plain_greedy(network, [0, 5, 6], 3)


@pytest.fixture(scope="module")
def export(network, tokenizer_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf") / "export"
    export_hf(network, tokenizer_file, 0, CONTEXT, folder)
    return folder


def test_a_checkpoint_and_its_export_score_and_write_alike(model, export, tmp_path):
    records = [{"q": f"{n} <eos> {'ab' * n}:", "a": f"y{n}"} for n in range(8)]
    task = task_of(tmp_path, records, answer="{{a}}", shots=1, grader="exact", max_tokens=6)
    chosen = EvalSettings(tasks=[task], generate=True)
    (ours,), (theirs,) = (
        evaluate_tasks(each, chosen) for each in (model, load_hf_model(export, model.device))
    )
    assert theirs.bits == pytest.approx(ours.bits, abs=2e-3)
    assert theirs.responses == ours.responses


def hf_model(kind, export, **options):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"intermediate_size": 32, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=VOCAB, **shape, **options)
    return AutoModelForCausalLM.from_config(config).requires_grad_(False), AutoTokenizer.from_pretrained(
        export
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("qwen3", {"head_dim": 16}),
        ("mistral", {"sliding_window": 5}),
        (
            "gemma3_text",
            {"sliding_window": 5, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
        ),
    ],
)
def test_other_architectures_match_their_own_forward_pass(export, kind, options):
    own, tokenizer = hf_model(kind, export, **options)
    wrapped = replace(from_hf(own, tokenizer), ends=frozenset())
    prompts = [[*range(10, 18), *range(20, 20 + length)] for length in (1, 3, 9, 4)]
    generate(wrapped, completions := [Completion(prompt) for prompt in prompts], 7)
    found = log_likelihoods(
        wrapped, [Question(each.prompt, [[1, 2, 3], each.tokens]) for each in completions]
    )
    for each, (_, nats) in zip(completions, found, strict=True):
        best = own(torch.tensor([each.prompt + each.tokens[:-1]])).logits[0, -7:].log_softmax(-1).max(-1)
        assert each.tokens == best.indices.tolist()
        assert nats == pytest.approx(best.values.sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("granite", {"logits_scaling": 4.0}), ("gemma2", {"head_dim": 8}), ("lfm2", {"full_attn_idxs": [1]})],
)
def test_a_model_that_we_would_score_wrongly_is_refused(export, kind, options):
    with pytest.raises(UserError, match="lm-eval"):
        from_hf(*hf_model(kind, export, **options))


@pytest.mark.gpu
def test_a_gpu_scores_and_writes_as_the_cpu_does(network, model, tokenizer_file):
    other = build("cuda")
    other.load_state_dict(network.state_dict())
    on_gpu = from_network(other, tokenizer_file, 0, CONTEXT)
    questions = [Question([0, 7, 7, 7, *range(1, n)], [[3, 4], [5]]) for n in range(2, 9)]
    assert np.allclose(log_likelihoods(on_gpu, questions), log_likelihoods(model, questions), atol=1e-2)
    generate(on_gpu, completions := [Completion(each.prompt) for each in questions], 5)
    assert [each.tokens for each in completions] == [
        plain_greedy(network, each.prompt, 5) for each in questions
    ]
