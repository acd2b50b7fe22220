"""The two kinds of base model. `tuned` is the folder of a finished stage, or None for the base itself."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...common.arrays import safetensors_errors
from ...common.chat import TEMPLATE
from ...common.errors import UserError
from ...common.files import atomic, open_to_readers, write_text
from ...common.parts import Stamp
from ...data_mix.tokenizer import encoder_for
from ...eval.hugging_face import ATTENTION, folder_stamps, from_hf, hf_files, read_hf, refuse_changed
from ...eval.language_model import LanguageModel, from_network
from ...model.config import ModelConfig
from ...model.export import export_hf
from ...model.network import Transformer
from ...train.data_parallel import DataParallelEngine
from ...train.engine import Engine
from ...train.finetune.hugging_face import HuggingFaceEngine, read_weights
from ...train.finetune.samples import Vocabulary, content_hash
from ...train.record import read_record
from ...train.settings import TrainSettings
from ...train.weights import load_model
from ...train.world import World, pick_device
from ..plan import prepare_study
from ..runs import find_run, last_step, run_record
from ..study import load_study
from .settings import BaseSettings


@dataclass(frozen=True)
class OwnBase:
    name: str
    identity: dict[str, Any]
    vocabulary: Vocabulary
    context: int
    folder: Path
    step: int

    @classmethod
    def open(cls, settings: BaseSettings) -> "OwnBase":
        study = load_study(settings.source)
        run, data = find_run(study, settings.arm, settings.seed, settings.model), prepare_study(study)
        record = run_record(study, data, run)
        record.refuse_if_stale()
        if (state := record.state()) != "finished":
            raise UserError(f"{run.folder}: is {state}; first run `moemix study {settings.source}`")
        # With these two, how samples share rows changes nothing.
        config = record.settings["model"] | {"document_mask": True, "balance_scope": "global"}
        identity = {"base": record.identity, "model": config, "vocab_size": data.corpus.vocab_size}
        identity["base_weights"] = read_record(run.folder)["weights"]  # a run may be trained a second time
        vocabulary = Vocabulary(data.corpus.tokenizer_file, [data.corpus.eos], data.corpus.eos)
        name = f"{study.out.name}/{run.label}"
        return cls(name, identity, vocabulary, study.train.seq_len, run.folder, last_step(study, run))

    def _read(self, tuned: Path | None, device: str = "cpu") -> Transformer:
        return load_model(tuned or self.folder, None if tuned else self.step, device)

    def engine(self, tuned: Path | None, settings: TrainSettings, world: World) -> Engine:
        config, size = ModelConfig(**self.identity["model"]), self.identity["vocab_size"]
        return DataParallelEngine(config, size, 1, settings, 0, world, self._read(tuned).state_dict())

    def language_model(self, tuned: Path | None, device: str) -> LanguageModel:
        network = self._read(tuned, device)
        return from_network(network, self.vocabulary.file, self.vocabulary.eos, self.context)

    def save(self, tuned: Path | None, folder: Path) -> None:
        export_hf(self._read(tuned), self.vocabulary.file, self.vocabulary.eos, self.context, folder)


@dataclass(frozen=True)
class HuggingFaceBase:
    name: str
    identity: dict[str, Any]
    vocabulary: Vocabulary
    context: int
    stamps: list[Stamp]

    @classmethod
    def open(cls, name: str, data_folder: Path) -> "HuggingFaceBase":
        before = folder_stamps(name)
        network, tokenizer = read_hf(name, torch.float32)
        model = from_hf(network, tokenizer)  # refuses a model that could mix samples outside attention
        if network.get_output_embeddings().bias is not None or tokenizer.eos_token_id is None:
            raise UserError(f"{name}: fine-tuning needs an eos token, and an output layer with no bias")
        fingerprint = content_hash(hf_files(name))
        file = data_folder / f"tokenizer-{fingerprint}.json"
        write_text(file, tokenizer.backend_tokenizer.to_str())
        vocabulary = Vocabulary(file, model.start, tokenizer.eos_token_id)
        return cls(name, {"base": fingerprint}, vocabulary, model.context, refuse_changed(name, before))

    def _read(self, tuned: Path | None) -> tuple[Any, Any]:
        network, tokenizer = read_hf(self.name, torch.float32)
        refuse_changed(self.name, self.stamps)
        if tuned:
            read_weights(network, tuned)
        return network, tokenizer

    def engine(self, tuned: Path | None, settings: TrainSettings, world: World) -> Engine:
        network, tokenizer = self._read(tuned)
        hidden = from_hf(network, tokenizer).hidden
        network.config.get_text_config()._attn_implementation = ATTENTION  # also while a layer is recomputed
        return HuggingFaceEngine(network, hidden, settings, world)

    def language_model(self, tuned: Path | None, device: str) -> LanguageModel:
        (network, tokenizer), chosen = self._read(tuned), pick_device(device)
        if chosen.type == "cuda":
            for parameter in network.parameters():  # not the buffers, as rotary speeds need fp32
                parameter.data = parameter.data.bfloat16()
        return from_hf(network.to(chosen), tokenizer)

    def save(self, tuned: Path | None, folder: Path) -> None:
        network, tokenizer = self._read(tuned)
        # The base's sampling settings and templates go. transformers loads some that it refuses to save.
        ends, tokenizer.chat_template = sorted(from_hf(network, tokenizer).ends), None
        network.generation_config = type(network.generation_config)(eos_token_id=ends)
        with safetensors_errors():
            network.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):
            open_to_readers(file)
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # tokenizers has no class of its own for a failed write
            raise UserError(f"{folder.parent}: the tokenizer cannot be saved here: {error}") from error


Base = OwnBase | HuggingFaceBase


def open_base(settings: BaseSettings, data_folder: Path) -> Base:
    return OwnBase.open(settings) if settings.is_study else HuggingFaceBase.open(settings.source, data_folder)


def export(base: Base, tuned: Path | None, folder: Path) -> None:
    """Write a Hugging Face folder whose chat template is the prompt format of training."""
    start = encoder_for(base.vocabulary.file).reference.decode(
        base.vocabulary.start, skip_special_tokens=False
    )
    with atomic(folder) as scratch:
        base.save(tuned, scratch)
        write_text(scratch / "chat_template.jinja", start + TEMPLATE)
        config = scratch / "tokenizer_config.json"
        # The template writes eos as text, which has to become the token again.
        write_text(
            config, json.dumps(json.loads(config.read_bytes()) | {"split_special_tokens": False}, indent=1)
        )
