"""Errors that the user can mend."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


class UserError(Exception):
    """Bad input. The message names the file, place and cause; the command exits with status 2."""


class Stopped(BaseException):
    """A signal asked the work to stop."""

    def __init__(self, message: str, signal: int, saved: bool = True) -> None:
        super().__init__(message + ". The same command goes on from there" * saved)
        self.signal, self.status = signal, 128 + signal


def describe(error: BaseException) -> str:
    """An error's message. The system's own are put in the form of ours: the file, then the cause."""
    if not isinstance(error, OSError) or not error.filename or error.filename2:
        return str(error)
    if isinstance(error, FileExistsError) and Path(error.filename).is_file():
        return f"{error.filename}: is a file, and a folder is needed there"
    return f"{error.filename}: {error.strerror}"


@contextmanager
def reported_errors() -> Iterator[None]:
    """End the process with a message in place of a traceback."""
    try:
        yield
    except (UserError, OSError, Stopped) as error:
        print(f"moemix: {describe(error)}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, Stopped) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:  # which is how Path.resolve, before Python 3.13, reports a loop of links
        if getattr(error.__context__, "errno", None) != errno.ELOOP:
            raise
        print(f"moemix: {error}", file=sys.stderr)
        sys.exit(2)


def require(extra: str, *modules: str) -> None:
    """Stop with the install command if a module of an optional extra is missing."""
    if missing := [name for name in modules if not find_spec(name)]:
        named = ", ".join(missing[:2]) + f" and {len(missing) - 2} more" * (len(missing) > 2)
        raise UserError(f"this needs {named}. In the moemix checkout, run: pip install '.[{extra}]'")
