"""The process that forks a pool's workers: a copy of the caller, or else a clean interpreter.

It runs none of the user's code, so a replacement starts just as the first worker did. Workers also
share its imports, and one address layout, which keeps those on one core from spoiling each other's
branch prediction. It has a process group of its own, and all signals but SIGCHLD blocked.

On macOS a fork cannot use the system's frameworks, even that of a clean interpreter. So with the
portable back end, each worker of a clean server goes on to start an interpreter of its own.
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
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from rollout._os import forking, reaper, signals
from rollout._os.backend import PORTABLE, processes
from rollout._os.environment import for_workers
from rollout._os.system import NO_SIGPIPE, die_with_parent

PATIENCE_SECONDS = 60.0
SILENT = "the process that forks them does not answer"
_ENDED = "the process that forks them has ended"
_MOST_DESCRIPTORS = 16
_CLEAN_BYTES = 32 << 20  # about what a clean interpreter takes, with NumPy and Gymnasium

_BOOTSTRAP = """\
import sys
entry, main, *numbers = sys.argv[1].split()
sys.path[:], sys.argv[1:] = sys.argv[2:], []
from rollout._os import fork_server
getattr(fork_server, entry)(main, *map(int, numbers))"""


class ForkServer:
    """Each worker runs the function `main`, given as "module:name", on `given` and its descriptors.

    With `fork`, `given` is any object. Otherwise it is a descriptor.
    """

    def __init__(self, main: str, given: Any, fork: bool) -> None:
        self.inherited_bytes = 0  # of the caller's memory, which workers share with it
        self._forked = fork
        self._socket, theirs = socket.socketpair()
        try:
            with theirs, signals.all_blocked():
                self._pid = (_fork if fork else _spawn)(theirs.fileno(), main, given)
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(PATIENCE_SECONDS)

    def wait_until_ready(self) -> None:
        self._await_answer()
        if self._forked:
            self.inherited_bytes = max(0, processes.inherited_bytes(self._pid) - _CLEAN_BYTES)

    def request(self, descriptors: list[int]) -> None:
        """Ask for a worker. The first descriptor is the socket of its reaper."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors)
        try:  # not with socket.send_fds, which ignores its flags
            self._socket.sendmsg([b"?"], [rights], NO_SIGPIPE)
            self._await_answer()  # macOS shuts down a socket that only a message holds
        except ConnectionError:
            raise ConnectionError(_ENDED) from None
        except TimeoutError:
            raise ConnectionError(SILENT) from None

    def close(self) -> None:
        with self._socket, contextlib.suppress(OSError):  # on macOS, if the server has ended
            self._socket.shutdown(socket.SHUT_RDWR)  # also for copies that a fork has made
        with contextlib.suppress(ChildProcessError):  # the caller ignores SIGCHLD, or has reaped it
            deadline = time.monotonic() + 1
            while not os.waitpid(self._pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(self._pid, signal.SIGKILL)
                time.sleep(0.001)

    def _await_answer(self) -> None:
        if not self._socket.recv(1):
            raise ConnectionError(_ENDED)


def _serve(main: str, caller: int, descriptor: int, given: Any, afresh: bool = False) -> None:
    """The server's life. Returns only in a worker, when that is done."""
    os.setpgid(0, 0)
    work = partial(_start_afresh, main) if afresh else _load(main)
    # Ignoring the signal would reap them too, but lose their CPU time for `time` and getrusage.
    signal.signal(signal.SIGCHLD, _reap_reapers)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    with socket.socket(fileno=descriptor) as requests:
        first, *rest = _fork_on_request(caller, requests)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    reaper.run(socket.socket(fileno=first), lambda parent: work(parent, given, *rest), rest)


def _load(main: str) -> Callable[..., None]:
    """Get this process ready to be, or to fork, a worker. The result takes its reaper's id."""
    signals.drop_handlers()
    function = pkgutil.resolve_name(main)
    gc.freeze()  # or each worker's collector would write to the pages that they share

    def work(parent: int, *arguments: Any) -> None:
        die_with_parent(parent)
        function(*arguments)

    return work


def _start_afresh(main: str, *numbers: int) -> NoReturn:
    os.execv(sys.executable, _command(_work, main, *numbers))


def _work(main: str, *numbers: int) -> None:
    _load(main)(*numbers)


def _reap_reapers(*_: Any) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_on_request(caller: int, requests: socket.socket) -> list[int]:
    """Returns only in a child."""
    requests.settimeout(0.25)
    with contextlib.suppress(ConnectionError):
        requests.send(b"!", NO_SIGPIPE)
        while descriptors := _next_request(caller, requests):
            requests.send(b"!", NO_SIGPIPE)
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
        while True:
            os.wait()
    os._exit(0)


def _next_request(caller: int, requests: socket.socket) -> list[int]:
    while os.getppid() == caller:  # a fork of the caller may keep the socket open
        with contextlib.suppress(TimeoutError):
            return socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)[1]
    return []


def _fork(descriptor: int, main: str, given: Any) -> int:
    return forking.fork(partial(_serve, main, os.getpid(), descriptor, given), keep=descriptor)


def _spawn(descriptor: int, main: str, pickles: int) -> int:
    child = subprocess.Popen(
        _command(_serve, main, os.getpid(), descriptor, pickles, int(PORTABLE)),
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor, pickles],
        env=for_workers(),
    )
    child.returncode = 0  # Popen must not reap it
    return child.pid


def _command(entry: Callable[..., None], main: str, *numbers: int) -> list[str]:
    """For a clean interpreter, with the flags and path of this one, that calls `entry`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # It leaves out the -X options that it does not know.
    flags += [f"-X{name}" + f"={v}" * (v is not True) for name, v in sys._xoptions.items()]
    call = " ".join([entry.__name__, main, *map(str, numbers)])
    return [sys.executable, *flags, "-c", _BOOTSTRAP, call, *map(str, sys.path)]
