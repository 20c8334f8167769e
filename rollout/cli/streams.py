"""Results go to standard output, and everything else to standard error."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

Settings = Annotated[
    tuple[str, ...],
    Parameter(
        name="--set",
        negative=(),
        consume_multiple=False,
        show_default=False,
        help="Change a key of the file, as in --set pool.num_envs=128. May be repeated.",
    ),
]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


def console(stderr: bool) -> Console:
    """One that prints the user's names and paths as they are."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """With control characters spelt out, so that a dataset's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def chatter_on_stderr() -> Iterator[None]:
    """Move there what envs and policies print, also from workers and from C."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
