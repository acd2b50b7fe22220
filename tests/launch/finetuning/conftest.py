import random

import pytest
import torch
from moemix.common.records import write_records
from moemix.launch.finetuning import runner
from moemix.launch.finetuning.settings import load_finetune
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

FILE = """
out: tuned
model: {shared}/base
sets: {{code: {shared}/code.jsonl, prose: {shared}/prose.jsonl}}
held_out: 4
train: {{max_steps: 3, batch_size: 6, seq_len: 96, lr: 3e-3, device: cpu}}
arms: {{code: code}}
"""
WORDS = "apple river stone cloud seven table green north".split()  # noqa: SIM905


def code_record(number):
    language = ("python", "javascript")[number % 2]
    comment = ("#", "//")[number % 2] + f" add {WORDS[number % 8]}"
    output = f"```{language}\n{comment}\ntotal = {number} + 1\n```"
    return {
        "instruction": f"Add one to {number}.",
        "input": "",
        "output": output,
        "language": language,
        "rank": number,
    }


def prose_record(number):
    words = " ".join(random.Random(number).choices(WORDS, k=2 + number % 9))
    return {"instruction": f"Say words {number}", "context": "Be brief.", "response": words}


@pytest.fixture(name="code_record")
def code_record_maker():
    return code_record


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    code, prose = list(map(code_record, range(60))), list(map(prose_record, range(44)))
    write_records(folder / "code.jsonl", code)
    write_records(folder / "prose.jsonl", prose)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=["</s>", "<s>"], initial_alphabet=alphabet)
    backend.train_from_iterator((str(value) for record in code + prose for value in record.values()), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token="<s>").save_pretrained(
        folder / "base"
    )
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=330, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, tie_word_embeddings=True, initializer_range=0.2, eos_token_id=0,
    )  # fmt: skip
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return folder


@pytest.fixture
def load(shared, tmp_path):
    (tmp_path / "f.yaml").write_text(FILE.format(shared=shared))
    return lambda *overrides: load_finetune(tmp_path / "f.yaml", overrides)


@pytest.fixture
def tune(load, monkeypatch):
    """Trains and evaluates, and leaves out the report, which takes most of the time."""
    monkeypatch.setattr(runner, "write_report", lambda *_: None)

    def run(*overrides, **chosen):
        runner.finetune(settings := load(*overrides), **chosen)
        return settings

    return run
