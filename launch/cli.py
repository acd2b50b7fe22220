"""The commands of `moemix`."""

import typer

from .commands import codeio, curate, data, evaluation, finetune, megatron, perturb, report, scaffold, study

app = typer.Typer(
    help="Fixed-budget data ablations on mixture-of-experts language models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 120},
)
for group in (study, data, evaluation, report, curate, scaffold, perturb, codeio, finetune, megatron):
    app.add_typer(group.app)
