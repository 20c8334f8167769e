"""Results go to standard output, and everything else to standard error."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Annotated, Any, TextIO

import msgspec
from cyclopts import Parameter
from rich.console import Console

from rollout._os.files import discard_writes, redirected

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


class _Console(Console):
    def on_broken_pipe(self) -> None:
        discard_writes(self.file.fileno())


def console(stderr: bool) -> Console:
    """One that prints the user's names and paths as they are."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """With control characters spelt out, so that a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(*lines: str) -> None:
    """Print results. A reader that has left, as `head` does, is no reason to fail."""
    with _unless_unread(sys.stdout):
        sys.stdout.writelines(f"{printable(line)}\n" for line in lines)
        sys.stdout.flush()


def say_json(value: Any) -> None:
    """In ASCII, and with null for the numbers that JSON lacks."""
    finite = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    say(json.dumps(finite, separators=(",", ":")))


def log(text: str) -> None:
    """Print a message, whose later lines are indented so that none can pass for another message."""
    # A log that is full or closed must not end the run.
    with suppress(OSError), _unless_unread(sys.stderr):
        print("\n  ".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


@contextmanager
def warnings_in_log() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        yield


@contextmanager
def prints_on_stderr() -> Iterator[None]:
    """Move there what envs and policies print, also from workers and from C."""
    say()
    with redirected(1, to=2):
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            say()


@contextmanager
def _unless_unread(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        discard_writes(stream.fileno())  # or the flush at exit would fail again


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    plain = re.sub(r"(?s)^\x1b\[\d+m(WARN: .*)\x1b\[0m$", r"\1", str(message))  # Gymnasium's colour
    log(f"warning: {plain}")
