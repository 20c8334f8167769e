"""Python's open files, whose buffers a fork would double and a worker's end would lose."""

import contextlib
import io
import sys
from collections.abc import Iterable
from typing import Any

from rollout._os import heap

File: type = io.IOBase.__base__  # type: ignore[assignment]  # the real base, not the ABC
_BUFFERED = io.BufferedWriter, io.BufferedRandom
_inherited: list[Any] = []


def plain_writers(files: Iterable[Any]) -> list[Any]:
    """Those that only buffer on the way to a descriptor, so that a flush changes nothing else."""
    found = []
    for file in files:
        with contextlib.suppress(ValueError):  # closed or detached
            buffer = file.buffer if type(file) is io.TextIOWrapper else file
            if type(buffer) in _BUFFERED and type(buffer.raw) is io.FileIO and not file.closed:
                found.append(file)
    return found


def inherit(writers: list[Any]) -> None:
    """In a fork: drop the lock, and the bytes, of any thread that was writing just then."""
    _inherited[:] = writers
    for file in writers:
        if type(file) is io.BufferedWriter and not file.closed:
            file.__init__(file.raw)  # type: ignore[misc]


def opened_here() -> list[Any]:
    """Those of a worker's own, outermost first. What it has inherited is frozen, and not seen."""
    files = heap.instances(File)
    streams = [sys.stdin, sys.stdout, sys.stderr]
    streams += [getattr(stream, "buffer", None) for stream in streams]
    kept = set(map(id, streams))
    files = [file for file in files if id(file) not in kept and not isinstance(file, io.RawIOBase)]
    return sorted(files, key=lambda f: (type(f) is not io.TextIOWrapper) + (type(f) in _BUFFERED))


def flush(files: Iterable[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # closed, or not for writing
            file.flush()


def close(files: Iterable[Any]) -> None:
    """A compressed file is whole only once it is closed."""
    for file in files:
        with contextlib.suppress(Exception):
            file.close()


def flush_inherited() -> None:
    flush([*_inherited, sys.stdout, sys.stderr])
