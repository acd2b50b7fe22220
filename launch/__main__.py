"""The `moemix` program."""

import io
import sys

from ..common.errors import reported_errors


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a ρ that the locale lacks
    with reported_errors():
        from .cli import app  # here, so that Ctrl-C during the imports ends quietly too

        app(prog_name="moemix")


if __name__ == "__main__":
    main()
