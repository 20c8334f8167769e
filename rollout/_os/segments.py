"""Shared memory that has no name, so that nothing is left of it after a crash."""

import contextlib
import os
from collections.abc import Callable

import posix_ipc

from rollout._os.backend import files
from rollout._os.interrupts import Deferral


def create_segment(size: int) -> int:
    """The descriptor of `size` bytes of POSIX shared memory, or of a memory file if there is none.

    On macOS it can only be mapped, shared, and its size is final.
    """
    try:
        return _prepared(_open_unnamed(), lambda fd: files.size_segment(fd, size))
    except (MemoryError, OSError, posix_ipc.Error):
        return _prepared(files.memory_file(), lambda fd: reserve(fd, 0, size))


def reserve(fd: int, offset: int, size: int) -> None:
    """Claim fresh pages of a memory file now: running out at a later write would be a SIGBUS."""
    try:
        files.allocate(fd, offset, size)
    except OSError as error:
        raise MemoryError(f"cannot get {size:,} bytes of shared memory: {error}") from error


def _open_unnamed() -> int:
    name = f"/rollout-{os.urandom(8).hex()}"  # macOS allows 31 characters
    with Deferral():
        try:
            return posix_ipc.SharedMemory(name, posix_ipc.O_CREX).fd
        finally:  # also on failure: out of descriptors, gVisor has made the file all the same
            with contextlib.suppress(posix_ipc.Error):
                posix_ipc.unlink_shared_memory(name)


def _prepared(fd: int, prepare: Callable[[int], None]) -> int:
    try:
        prepare(fd)
    except BaseException:
        os.close(fd)
        raise
    return fd
