"""Model folders that transformers would load wrongly, with a warning at most."""

import json
import os

import pytest
import torch
from moemix.common.errors import UserError
from moemix.eval.hugging_face import from_hf, hf_files, load_hf_model
from moemix.eval.settings import EvalSettings
from moemix.launch.eval_command import eval_hf
from moemix.launch.finetuning.bases import HuggingFaceBase
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast


def build(kind="llama", vocab_size=256, **options):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    shape |= {"intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, vocab_size=vocab_size, **shape, **options)
    )


@pytest.fixture
def folder(tmp_path):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    build().save_pretrained(tmp_path)
    return tmp_path


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_weights_that_would_be_filled_at_random_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    for head in ({}, {"lm_head.weight": torch.zeros(3, 16)}):
        kept = {name: weight.clone() for name, weight in weights.items() if name != "lm_head.weight"}
        save_file(kept | head, folder / "model.safetensors")
        with pytest.raises(UserError, match=r"lacks weights .* lm_head\.weight"):
            load_hf_model(folder)


def test_a_missing_or_foreign_tokenizer_is_refused(folder):
    build(vocab_size=100).save_pretrained(folder)
    with pytest.raises(UserError, match="belong to another model"):
        load_hf_model(folder)
    (folder / "tokenizer.json").unlink()
    change(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(UserError, match="tokenizer's files are missing"):
        load_hf_model(folder)


def test_a_pickle_is_refused_even_if_a_safetensors_index_names_it(folder):
    torch.save(weights := load_file(folder / "model.safetensors"), folder / "weights.bin")
    (folder / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "weights.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="a pickle"):
        load_hf_model(folder)


def test_loading_asks_the_hub_for_no_kernel_and_no_conversion(folder, monkeypatch):
    load, seen = AutoModelForCausalLM.from_pretrained, []

    def watched(*given, **options):
        seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*given, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    change(folder / "config.json", attn_implementation="no_such_kernel")
    assert load_hf_model(folder).context == 2048
    assert seen == ["1"]


def test_every_file_that_changes_a_score_is_part_of_the_model(folder):
    deciding = {"chat_template.jinja", "merges.txt", "special_tokens_map.json", "spiece.model"}
    for name in (*deciding, "README.md", "scores.csv"):
        (folder / name).touch()
    (folder / "configs").mkdir()
    names = {file.name for file in hf_files(folder)}
    assert {*deciding, "model.safetensors", "tokenizer.json"} <= names
    assert not {"README.md", "scores.csv", "configs"} & names


def test_no_score_is_kept_of_a_model_that_changed_as_it_loaded(folder, tmp_path, monkeypatch):
    def saved_over(*given):
        (folder / "model.safetensors").touch()
        return from_hf(*given)

    (tmp_path / "sums.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}')
    task = {"name": "gsm8k", "source": str(tmp_path / "sums.jsonl"), "shots": 0}
    monkeypatch.setattr("moemix.eval.hugging_face.from_hf", saved_over)
    with pytest.raises(UserError, match="changed while it was in use"):
        eval_hf(str(folder), EvalSettings(tasks=[task]), tmp_path / "scores")
    assert not list((tmp_path / "scores").iterdir())


def test_a_base_that_changes_between_runs_is_refused(folder, tmp_path):
    change(folder / "tokenizer_config.json", eos_token="!")
    base = HuggingFaceBase.open(str(folder), tmp_path / "data")
    assert base.language_model(None, "cpu").context == base.context
    (folder / "model.safetensors").touch()
    with pytest.raises(UserError, match="changed while it was in use"):
        base.language_model(None, "cpu")


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}


@pytest.mark.parametrize(
    ("kind", "options", "context"),
    [
        ("mistral", {"sliding_window": 80}, 512),  # tells its attention of the window
        ("phimoe", {"sliding_window": 80, "num_local_experts": 2}, 80),  # has it in its mask alone
        ("phi3", {"original_max_position_embeddings": 90, "rope_parameters": LONG_ROPE}, 90),
    ],
)
def test_the_context_ends_where_we_would_stop_agreeing_with_the_model(folder, kind, options, context):
    model = build(kind, max_position_embeddings=512, **options)
    assert from_hf(model, AutoTokenizer.from_pretrained(folder)).context == context
