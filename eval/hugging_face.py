"""Hugging Face models, run with our attention, so that they too share prefixes."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..common.chat import TEMPLATE
from ..common.errors import UserError, require
from ..common.parts import Stamp, stamp
from .attention import Branches, KeysValues
from .language_model import LanguageModel

ATTENTION = "moemix"
PROBE = "The sum of 17 and 25 is 42, and half of that is 21."
DECIDING = re.compile(r"safetensors|config|token|vocab|merges|template|\.model$")  # of a model's files


def load_hf_model(name: str | Path, device: torch.device | None = None) -> LanguageModel:
    """From a folder or the Hub: in fp32 on the CPU, as stored on a GPU."""
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokenizer = read_hf(name, "auto" if device.type == "cuda" else torch.float32)
    return from_hf(model.to(device), tokenizer)


def read_hf(name: str | Path, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The model, on the CPU, and its tokenizer. No pickle or remote code runs."""
    require("eval", "transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Despite use_safetensors, an index may name pickles. And for a Hub model that has only those,
    # transformers would have a pull request opened on it, and load that.
    no_pickle = patch("torch.load", side_effect=ValueError("its weights are a pickle, not safetensors"))
    try:
        with no_pickle, patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, use_safetensors=True, trust_remote_code=False,
                attn_implementation="eager",  # a config may name a kernel, which is code from the Hub
                output_loading_info=True, ignore_mismatched_sizes=True,
            )  # fmt: skip
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers, the Hub client and safetensors each have their own
        cause = str(error).strip().partition("\n")[0]
        if os.fspath(name).startswith((".", "/")) and not Path(name).exists():
            cause = "no such folder"
        raise UserError(f"{name}: cannot be loaded as a Hugging Face model: {cause}") from None
    model, loading = loaded
    # transformers fills these at random, and makes an empty tokenizer where the files are missing.
    if lacking := [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]:
        raise UserError(f"{name}: lacks weights that its config.json calls for, such as {min(lacking)}")
    if not tokenizer.tokenize(PROBE) or tokenizer.vocab_size > len(model.get_input_embeddings().weight):
        raise UserError(f"{name}: its tokenizer's files are missing, or belong to another model")
    return model, tokenizer


def hf_files(name: str | Path) -> list[Path]:
    """The files that decide a model that has been loaded."""
    from transformers.utils import cached_file

    return _deciding(Path(str(cached_file(name, "config.json", local_files_only=True))).parent)


def refuse_changed(name: str | Path, before: list[Stamp]) -> list[Stamp]:
    """A loaded model's stamps, which must equal any from `before`: a trainer may be saving over it."""
    stamps = list(map(stamp, hf_files(name)))
    if before and stamps != before:
        raise UserError(f"{name}: changed while it was in use; run again")
    return stamps


def folder_stamps(name: str | Path) -> list[Stamp]:
    """A model's stamps before it is loaded. One from the Hub has none."""
    return list(map(stamp, _deciding(Path(name)))) if Path(name).is_dir() else []


def _deciding(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if DECIDING.search(file.name) and file.is_file()]


def from_hf(model: Any, tokenizer: Any) -> LanguageModel:
    """Wrap a model that is in memory, in eval mode. Outside our calls it keeps its own attention."""
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, _attention)
    config, head = model.eval().config.get_text_config(), model.get_output_embeddings()

    def hidden(tokens: Tensor, positions: Tensor, attend: Any) -> Tensor:
        own, config._attn_implementation = config._attn_implementation, ATTENTION
        try:
            # A ready mask keeps transformers from building one.
            unused = torch.zeros(1, 1, 1, 1, device=tokens.device)
            inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": unused}
            return model.base_model(**inputs, use_cache=False, moemix_attend=attend).last_hidden_state
        finally:
            config._attn_implementation = own

    def encode(texts: list[str]) -> list[list[int]]:
        return tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        ).input_ids

    opened, plain = tokenizer(PROBE).input_ids, encode([PROBE])[0]
    start = opened[: opened.index(plain[0])]
    listed = model.generation_config.eos_token_id
    wrapped = LanguageModel(
        hidden=hidden,
        logits=lambda states: head(states).float(),
        encode=encode,
        decode=lambda tokens: tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ),
        start=start,
        ends=frozenset([tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])])
        - {None},
        context=getattr(config, "max_position_embeddings", 2048),
        cache_bytes=0,
        device=model.device,
        chat=str(tokenizer.chat_template).endswith(TEMPLATE),
    )
    probed = _check_agreement(model, wrapped, start + plain)
    wrapped.cache_bytes = sum(held[:, :, 0].nbytes for pair in probed.kept.values() for held in pair)
    # Past these lengths a model changes its mask or its rotary speeds, which our attention would not follow.
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    limits = [limit for limit in limits if limit not in probed.biases]
    limits.append(rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"])
    wrapped.context = min([wrapped.context, *filter(None, limits)])
    return wrapped


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, moemix_attend: Any, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError
    if (scaling := options.get("scaling")) and scaling != q.shape[-1] ** -0.5:
        q = q * (scaling * q.shape[-1] ** 0.5)
    return moemix_attend(module.layer_idx, q, k, v, options.get("sliding_window")).transpose(1, 2), None


@torch.inference_mode()
def _check_agreement(model: Any, wrapped: LanguageModel, probe: list[int]) -> Branches:
    """Refuse a model that mixes tokens outside its attention, or changes logits after its head.

    The probe's second half is read after the first half's keys and values, as in evaluation.
    """
    tokens = torch.tensor([probe], device=wrapped.device)
    positions = torch.arange(len(probe), device=wrapped.device)[None]
    kept: KeysValues = {}
    with suppress(NotImplementedError, TypeError, AttributeError, RuntimeError):
        for part, at in zip(tokens.chunk(2, 1), positions.chunk(2, 1), strict=True):
            attend = Branches(kept, at, torch.zeros_like(part), keep=True)
            ours, kept = wrapped.logits(wrapped.hidden(part, at, attend)), attend.kept
        theirs = model(tokens).logits[:, -ours.shape[1] :].float()
        tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
        if kept and (ours - theirs).norm() <= tolerance * theirs.norm():
            return attend
    raise UserError(
        f"{model.name_or_path}: moemix eval runs decoders with plain attention and logits, "
        f"and {model.config.model_type} has others; evaluate it with lm-eval"
    )
