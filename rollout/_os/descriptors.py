"""The descriptors that a fork of the caller inherits."""

import contextlib
import fcntl
import os
import resource
import socket
import stat

from rollout._os.backend import files

_HEADROOM = 32
_reopened: list[int] = []


def let_go(keep: set[int]) -> None:
    """Hold nothing that another would wait for: pipes, connections, ports and file locks.

    Their numbers stay taken, by a descriptor that refuses all use, since objects still name them.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # so a worker has room for its own
    with contextlib.suppress(OSError, ValueError):  # macOS has a ceiling below the hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + _HEADROOM, hard), hard))
    found = files.descriptors()
    _reopened.clear()  # in a worker that has a pool, the numbers may name other files by now
    useless = files.open_useless()
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or looking at a socket would make it non-blocking, for all
    for descriptor, name in found.items():
        if descriptor in keep:
            continue
        if name.startswith(("pipe:", "/memfd:rollout")) or _is_connection(descriptor, name):
            os.dup2(useless, descriptor, inheritable=False)
        elif _is_own_to_a_reader(descriptor):
            _reopened.append(descriptor)
    socket.setdefaulttimeout(timeout)
    os.close(useless)
    separate_positions()


def separate_positions() -> None:
    """Give files that are read a position of this process's own, so that no read moves another."""
    for descriptor in _reopened:
        with contextlib.suppress(OSError):  # we may have lost the right to open it
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            again = files.open_again(descriptor, flags)
            os.dup2(again, descriptor, inheritable=False)
            os.close(again)
            os.lseek(descriptor, position, os.SEEK_SET)


def _is_connection(descriptor: int, name: str) -> bool:
    if not name.startswith("socket:"):
        return False
    with socket.socket(fileno=os.dup(descriptor)) as probe:
        return probe.type != socket.SOCK_DGRAM


def _is_own_to_a_reader(descriptor: int) -> bool:
    """Writers go on sharing one position, or they would write over each other."""
    mode = os.fstat(descriptor).st_mode
    read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    is_file = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
    return is_file and (read_only or files.holds_flock(descriptor))
