"""What `open` and pathlib do not offer: locks, syncing, mapping and redirection."""

import errno
import fcntl
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from rollout._os.backend import files

_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL

allocate, memory_file, start_writeback = files.allocate, files.memory_file, files.start_writeback


def flock(file: FileIO) -> bool:
    """False if the file system has no such locks. Raises `BlockingIOError` if another holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def unlock(file: FileIO) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)


def under_lock(function: Callable[..., Any], file: FileIO, byte: int) -> Callable[..., Any]:
    """`function`, which now runs only while this process holds the lock on that byte."""

    def call(*arguments: Any) -> Any:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, byte)
        try:
            return function(*arguments)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)

    return call


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        files.flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def map_and_close(descriptor: int) -> memoryview:
    """The whole file, copy-on-write."""
    with open(descriptor, "rb"):
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def close_on_exec(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)


@contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    original = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def discard_writes(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
