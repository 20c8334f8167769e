"""Temporary files for files in memory, sockets for bells, and this process's descriptors.

On macOS, POSIX shared memory is sized only once, and is never read, written or mapped privately.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import resource
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator

import psutil

from rollout._os.interrupts import Deferral

_LEAST_OPEN_FILES = 1024  # as on Linux. macOS allows 256 unless asked, and a worker takes four.
_LONGEST_FOLDER = 64  # bytes, since a socket's path has at most 103
_CHUNK_BYTES = 1 << 20


def bell() -> int:
    folder = tempfile.gettempdir()
    folder = folder if len(os.fsencode(folder)) <= _LONGEST_FOLDER else "/tmp"
    path = os.path.join(folder, f"rollout-{os.urandom(8).hex()}")
    with Deferral(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.bind(path)
        try:
            own.connect(path)
        finally:
            os.unlink(path)
        own.setblocking(False)
        return own.detach()


def memory_file() -> int:
    with Deferral():
        descriptor, path = tempfile.mkstemp(prefix="rollout-")
        os.unlink(path)
    os.fchmod(descriptor, 0)  # by which `descriptors` knows it
    return descriptor


def allocate(descriptor: int, offset: int, size: int) -> None:
    """F_PREALLOCATE would claim space only at the file's end."""
    zeros, end = memoryview(bytes(min(size, _CHUNK_BYTES))), offset + size
    while offset < end:
        offset += os.pwrite(descriptor, zeros[: end - offset], offset)


def size_segment(descriptor: int, size: int) -> None:
    """Swap backs it, and no mount limits it."""
    os.ftruncate(descriptor, size)


def write_shared(descriptor: int, buffers: list[memoryview], offset: int) -> None:
    with mmap.mmap(descriptor, os.fstat(descriptor).st_size) as memory:
        memory.seek(offset)
        for buffer in buffers:
            memory.write(buffer)


def read_shared(descriptor: int, buffers: list[memoryview], offset: int) -> None:
    if (size := os.fstat(descriptor).st_size) < offset + sum(map(len, buffers)):
        raise EOFError("the shared memory is shorter than its message says")
    with mmap.mmap(descriptor, size) as memory, memoryview(memory) as view:
        for buffer in buffers:
            buffer[:] = view[offset : offset + len(buffer)]
            offset += len(buffer)


def flush_to_disk(descriptor: int) -> None:
    """The fsync of macOS leaves the data in the drive's cache, to be written in any order."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as over a network
                raise


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """No portable call asks for it."""


def descriptors() -> dict[int, str]:
    """Names tell only the kind, in the words of Linux."""
    return {descriptor: _kind(status) for descriptor, status in _statuses()}


def _statuses() -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself
            yield descriptor, os.fstat(descriptor)


def _kind(status: os.stat_result) -> str:
    if status.st_mode == stat.S_IFREG and not status.st_nlink:
        return "/memfd:rollout"
    return {stat.S_IFIFO: "pipe:", stat.S_IFSOCK: "socket:"}.get(stat.S_IFMT(status.st_mode), "")


def open_useless() -> int:
    return os.open("/", os.O_RDONLY)


def holds_flock(descriptor: int) -> bool:
    """Whether anybody has the file's exclusive lock."""
    try:
        with open(open_again(descriptor, os.O_RDONLY), "rb") as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def open_again(descriptor: int, flags: int) -> int:
    """By its path, since what /dev/fd opens on macOS shares the position and the locks."""
    for file in psutil.Process().open_files():
        if file.fd == descriptor and os.path.samestat(os.stat(file.path), os.fstat(descriptor)):
            return os.open(file.path, flags)
    raise FileNotFoundError("the file has no name")


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_LEAST_OPEN_FILES, hard)), hard))


_allow_open_files()
