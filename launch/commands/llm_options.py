"""The options of every command that asks a language model."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ...common.llm import LLMSettings

OPTIONS = {
    "server": (str, "URL", "An OpenAI-compatible server. Its key is read from MOEMIX_API_KEY."),
    "model": (str, "NAME", "The model to ask on that server."),
    "max_tokens": (str, "N", "The longest reply.  [default: 4096]"),
    "temperature": (float, None, "[default: the server's]"),
    "concurrency": (int, None, "Requests at a time.  [default: 16]"),
    "timeout": (float, None, "Seconds to wait for a reply.  [default: 600]"),
}
EstimateOnly = Annotated[bool, typer.Option("--estimate", help="Print the tokens needed, and send nothing.")]


def llm_settings(**options: Any) -> "LLMSettings | None":
    """The settings that these options give, or None if none of them was given."""
    from ...common.llm import LLMSettings
    from ...common.settings import from_options

    given = {name: value for name, value in options.items() if value is not None}
    return from_options(LLMSettings, given) if given else None


def with_llm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command OPTIONS in place of its parameter `llm`, which gets their `llm_settings`."""

    @wraps(command)
    def run(**given: Any) -> None:
        command(llm=llm_settings(**{name: given.pop(name) for name in OPTIONS}), **given)

    parameters = dict(inspect.signature(command).parameters)
    llm = parameters.pop("llm")
    for name, (kind, metavar, text) in OPTIONS.items():
        option: Any = Annotated[kind | None, typer.Option(metavar=metavar, help=text)]
        parameters[name] = llm.replace(name=name, annotation=option)
    vars(run)["__signature__"] = inspect.Signature(list(parameters.values()))
    return run
