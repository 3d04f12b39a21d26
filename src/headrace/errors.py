"""The errors that users are meant to read."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

PREFIX = "headrace: "
"""Starts the last line that a failing command prints."""


class HeadraceError(Exception):
    """A failure whose one-line message says all that there is to say. It never gets a traceback."""

    status = 1


class InputError(HeadraceError):
    """Something that a user or a client gave cannot work."""

    status = 2


def one_line(error: BaseException) -> str:
    """The error's message on one line, after its type unless it is one of ours."""
    text = " ".join(str(error).split())
    return text if isinstance(error, HeadraceError) else f"{type(error).__name__}: {text}"


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, one of which may be stuck in an environment or an update."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def die(message: str) -> NoReturn:
    """Ends the process with this error, from any thread."""
    print(f"{PREFIX}{message}", file=sys.stderr)
    exit_now(1)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import inside the block into a line that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs headrace[{extra}], and {error.name} is missing: "
            f"run pip install '.[{extra}]' in the Headrace checkout"
        ) from None
