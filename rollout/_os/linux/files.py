"""Files in memory, bells, space on disk, and this process's descriptors."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from itertools import islice

from rollout._os.linux.procfs import read
from rollout._os.system import eventfd, memfd

_MOST_BUFFERS = 1024  # that one call takes


def bell() -> int:
    """One descriptor, which any process can ring without blocking."""
    return eventfd()


def memory_file() -> int:
    """An empty file with no name, which can be read, written, mapped and made larger."""
    return memfd()


def allocate(descriptor: int, offset: int, size: int) -> None:
    """Claim the space for a range that holds nothing yet."""
    os.posix_fallocate(descriptor, offset, size)


def size_segment(descriptor: int, size: int) -> None:
    """Give a new object of POSIX shared memory its size."""
    allocate(descriptor, 0, size)


def write_shared(descriptor: int, buffers: list[memoryview], offset: int) -> None:
    _transfer(os.pwritev, descriptor, buffers, offset)


def read_shared(descriptor: int, buffers: list[memoryview], offset: int) -> None:
    """Raises `EOFError` if the memory is too short."""
    _transfer(os.preadv, descriptor, buffers, offset)


def _transfer(call: Callable[..., int], file: int, buffers: list[memoryview], offset: int) -> None:
    """One call takes only so many buffers, and 2 GB."""
    left = deque(filter(None, buffers))
    while left:
        if not (size := call(file, list(islice(left, _MOST_BUFFERS)), offset)):
            raise EOFError("the shared memory is shorter than its message says")
        offset += size
        while left and len(left[0]) <= size:
            size -= len(left.popleft())
        if size:
            left[0] = left[0][size:]


def flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Send these bytes to the disk now, without waiting. Otherwise it idles until the next sync."""
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def descriptors() -> dict[int, str]:
    """This process's open descriptors, each with the name of its file."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # that of the listing itself
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def open_useless() -> int:
    """A descriptor that can be neither read nor written."""
    return os.open(os.devnull, os.O_PATH)


def holds_flock(descriptor: int) -> bool:
    return "FLOCK" in read(f"/proc/self/fdinfo/{descriptor}")


def open_again(descriptor: int, flags: int) -> int:
    """The same file, even a deleted one, with a position and locks of its own."""
    return os.open(f"/proc/self/fd/{descriptor}", flags)
