"""A run's model, read back from a checkpoint for inference or export."""

from pathlib import Path

import torch
from pydantic import PositiveInt, TypeAdapter, ValidationError

from ..common.errors import UserError
from ..common.files import Unreadable
from ..model.config import ModelConfig
from ..model.network import Transformer
from ..model.ops import choose_ops
from .checkpoints import Checkpoint, Checkpoints
from .megatron.weights import reader
from .record import RECORD, read_record, saved_steps
from .slices import open_slices
from .world import pick_device


def load_model(run_folder: str | Path, step: int | None = None, device: str = "auto") -> Transformer:
    """The model at `step`, or at the last checkpoint. It needs only the run's folder."""
    run_folder = Path(run_folder)
    if not (steps := saved_steps(run_folder)):
        raise UserError(f"{run_folder}: has no checkpoint; train it first, with `moemix train`")
    if step is not None and step not in steps:
        advice = "train it further" if step > steps[-1] else "see train.checkpoint_every and keep_checkpoints"
        raise UserError(f"{run_folder}: has checkpoints of steps {steps} only; {advice}")
    try:
        checkpoint = Checkpoint.open(Checkpoints(run_folder).path(step or steps[-1]))
    except Unreadable as damage:
        raise UserError(f"{damage}. `moemix train` on this run goes on from the checkpoint before") from None
    settings = read_record(run_folder)["settings"]
    try:
        config = ModelConfig.model_validate(settings["model"])
        vocab_size = TypeAdapter(PositiveInt).validate_python(settings["vocab_size"])
    except (KeyError, ValidationError):
        raise UserError(f"{run_folder / RECORD}: describes no model of moemix's") from None
    with open_slices(checkpoint) as slices, torch.no_grad():
        stored = sum(part.get_shape()[0] for parts in slices.parts.values() for part in parts)
        if stored < config.parameter_count(vocab_size):  # before any memory is taken
            raise slices.foreign(
                f"holds {stored:,} values for {config.parameter_count(vocab_size):,} weights"
            )
        with (chosen := pick_device(device)):
            model = Transformer(config, vocab_size, choose_ops(chosen, "auto", "auto", config))
        read = reader(slices, config, vocab_size) if settings.get("engine") == "megatron" else slices.read
        for name, tensor in model.state_dict().items():
            read(f"model/{name}", tensor)
    model.refresh()
    return model.eval().requires_grad_(False)
