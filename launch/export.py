"""A run as a Hugging Face model, and an arm as a Megatron data blend."""

from pathlib import Path

from ..common.errors import UserError
from ..common.files import refuse_occupied
from ..common.progress import note
from ..data_mix.blend import write_blend
from .plan import prepare_study
from .runs import Run, last_step, load_run_model, run_mixture, run_record
from .study import Study


def export_model(study: Study, run: Run, folder: str | Path, step: int | None = None) -> None:
    """Write the finished run, or its checkpoint at `step`, as a Qwen3(-MoE) folder with its tokenizer."""
    refuse_occupied(Path(folder))  # both before the data is prepared and the model read, which take long
    if not run.folder.exists():
        raise UserError(f"{run.folder}: does not exist; train it first")

    from ..model.export import export_hf

    data = prepare_study(study)
    run_record(study, data, run).refuse_if_stale()  # or the tokenizer might not be the run's
    model = load_run_model(run, last_step(study, run) if step is None else step, "cpu")
    export_hf(model, data.corpus.tokenizer_file, data.corpus.eos, study.train.seq_len, folder)


def export_blend(study: Study, run: Run, path: str | Path) -> None:
    """Write the shares of the run's arm as a file for Megatron's `--data-args-path`."""
    for caveat in write_blend(run_mixture(prepare_study(study), run), Path(path)):
        note(caveat)
