"""Starts and ends clean interpreters, which have run none of the caller's script."""

import contextlib
import os
import signal
import subprocess
import sys

STACK_SIGNAL = signal.SIGRTMAX - 1

# A group of its own keeps Ctrl-C from the child, and lets one signal end all its children.
_BOOTSTRAP = """\
import os, sys
os.setpgid(0, 0)
numbers, sys.path[:], sys.argv[1:] = sys.argv[1], sys.argv[2:], []
from {module} import main
main(*map(int, numbers.split()))"""

_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
_DEFAULTS = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "PYTHONHASHSEED": "0",  # or an env that loops over a set of names would not replay
    "PYTHONUNBUFFERED": "1",  # or what an env printed before it crashed would be lost
}


def spawn(module: str, descriptors: list[int]) -> int:
    """The id of a new child that runs the module's `main(parent, *descriptors)`."""
    numbers = " ".join(map(str, [os.getpid(), *descriptors]))
    # A worker inherits this mask, and lifts it once it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, STACK_SIGNAL])
    try:
        child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP.format(module=module), numbers, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=_DEFAULTS | os.environ,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Popen must never reap it: after that, its group id could be another's.
    child.returncode = 0
    return child.pid


def has_ended(pid: int) -> bool:
    try:
        return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    except ChildProcessError:  # the caller ignores SIGCHLD, or has reaped it
        return True


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def reap(pid: int) -> int:
    """Kill the child and its group, and return its exit code."""
    send_signal(-pid, signal.SIGKILL)
    send_signal(pid, signal.SIGKILL)  # it may not have its group yet
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:
        return 0
