"""Shared memory that has no name, so that nothing is left of it after a crash."""

import os

import posix_ipc

from rollout._os.files import allocate
from rollout._os.interrupts import Deferral
from rollout._os.system import memory_file


def create_segment(size: int) -> int:
    """The descriptor of `size` bytes of POSIX shared memory, or a memfd if /dev/shm has none."""
    try:
        with Deferral():
            memory = posix_ipc.SharedMemory(None, posix_ipc.O_CREX)
            memory.unlink()
        return _filled(memory.fd, size)
    except (MemoryError, OSError, posix_ipc.Error):
        return _filled(memory_file(), size)


def reserve(fd: int, offset: int, size: int) -> None:
    """Claim the pages now: running out at a later write would be a SIGBUS."""
    try:
        allocate(fd, offset, size)
    except OSError as error:
        raise MemoryError(f"cannot get {size:,} bytes of shared memory: {error}") from error


def _filled(fd: int, size: int) -> int:
    try:
        reserve(fd, 0, size)
    except BaseException:
        os.close(fd)
        raise
    return fd
