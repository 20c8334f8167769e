"""The process that forks a pool's workers: a copy of the caller, or else a clean interpreter.

It runs none of the user's code, so a replacement starts just as the first worker did. Workers also
share its imports, and one address layout, which keeps those on one core from spoiling each other's
branch prediction. It has a process group of its own, and all signals blocked.
"""

import contextlib
import gc
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from array import array
from functools import partial
from typing import Any

from rollout._os import forking, procfs, reaper, signals
from rollout._os.environment import for_workers

PATIENCE_SECONDS = 60.0
_ENDED = "the process that forks them has ended"
_MOST_DESCRIPTORS = 16
_CLEAN_BYTES = 32 << 20  # about what a clean interpreter takes, with NumPy and Gymnasium

_BOOTSTRAP = """\
import sys
caller, descriptor, pickles = map(int, sys.argv[1].split())
main, sys.path[:], sys.argv[1:] = sys.argv[2], sys.argv[3:], []
from rollout._os.fork_server import serve
serve(caller, descriptor, main, pickles)"""


class ForkServer:
    """Each worker runs the function `main`, given as "module:name", on `given` and its descriptors.

    With `fork`, `given` is any object. Otherwise it is a descriptor.
    """

    def __init__(self, main: str, given: Any, fork: bool) -> None:
        self.inherited_bytes = 0  # of the caller's memory, which workers share with it
        self._forked = fork
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs, signals.all_blocked():
                self._pid = (_fork if fork else _spawn)(theirs.fileno(), main, given)
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(PATIENCE_SECONDS)

    def wait_until_ready(self) -> None:
        if not self._socket.recv(1):
            raise ConnectionError(_ENDED)
        if self._forked:
            self.inherited_bytes = max(0, procfs.anonymous_bytes(self._pid) - _CLEAN_BYTES)

    def request(self, descriptors: list[int]) -> None:
        """Ask for a worker. The first descriptor is the socket of its reaper."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors)
        try:  # not with socket.send_fds, which ignores its flags
            self._socket.sendmsg([b"?"], [rights], socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise ConnectionError(_ENDED) from None

    def close(self) -> None:
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)  # also for copies that a fork has made
        with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD, or has reaped it
            deadline = time.monotonic() + 1
            while not os.waitpid(self._pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(self._pid, signal.SIGKILL)
                time.sleep(0.001)


def serve(caller: int, descriptor: int, main: str, given: Any) -> None:
    """The server's life. Returns only in a worker, when that is done."""
    os.setpgid(0, 0)
    signals.drop_handlers()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the reapers
    work = partial(pkgutil.resolve_name(main), given)
    gc.freeze()  # or each worker's collector would write to the pages that they share
    with socket.socket(fileno=descriptor) as requests:
        first, *rest = _fork_on_request(caller, requests)
    reaper.run(socket.socket(fileno=first), partial(work, *rest), rest)


def _fork_on_request(caller: int, requests: socket.socket) -> list[int]:
    """Returns only in a child."""
    requests.settimeout(0.25)
    with contextlib.suppress(ConnectionError):
        requests.send(b"!")
        while descriptors := _next_request(caller, requests):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # BLAS has threads, and minds forks itself
                    if not os.fork():
                        return descriptors
            except OSError as error:
                os.write(descriptors[0], reaper.STARTED.pack(-(error.errno or 1)))
            for descriptor in descriptors:
                os.close(descriptor)
    os.killpg(0, signals.LEAVE_SIGNAL)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of them
    os._exit(0)


def _next_request(caller: int, requests: socket.socket) -> list[int]:
    while os.getppid() == caller:  # a fork of the caller may keep the socket open
        with contextlib.suppress(TimeoutError):
            return socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)[1]
    return []


def _fork(descriptor: int, main: str, given: Any) -> int:
    return forking.fork(partial(serve, os.getpid(), descriptor, main, given), keep=descriptor)


def _spawn(descriptor: int, main: str, pickles: int) -> int:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # It leaves out the -X options that it does not know.
    flags += [f"-X{name}" + f"={v}" * (v is not True) for name, v in sys._xoptions.items()]
    numbers = f"{os.getpid()} {descriptor} {pickles}"
    child = subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, numbers, main, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor, pickles],
        env=for_workers(),
    )
    child.returncode = 0  # Popen must not reap it
    return child.pid
