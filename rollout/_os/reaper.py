"""A worker's parent. It passes signals on, and ends all that the worker leaves behind.

It is a subreaper, so a simulator that calls `setsid` or makes itself a daemon stays its descendant.
`Process` is the caller's end of its socket.
"""

import contextlib
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Callable

from rollout._os import procfs
from rollout._os.signals import LEAVE_SIGNAL, do_nothing
from rollout._os.system import adopt_orphans, die_with_parent

STARTED = struct.Struct("q")  # the worker's id, or minus the errno of its fork
ENDED = struct.Struct("qd")  # its exit code and CPU seconds
ORPHAN_SECONDS = 3.0  # that a worker has to close its envs once the caller is gone


def run(caller: socket.socket, work: Callable[[], None], descriptors: list[int]) -> None:
    """Fork a worker that owns `descriptors`, and outlive it. Returns only in the worker."""
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        worker = os.fork()
    except OSError as error:
        caller.send(STARTED.pack(-(error.errno or 1)))
        os._exit(1)
    if not worker:
        caller.close()
        os.setpgid(0, 0)
        die_with_parent()
        return work()
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            caller.send(STARTED.pack(worker))
        ending = _wait_for(worker, caller)
        _end_descendants()
        caller.send(ending)
    finally:
        os._exit(0)


def _wait_for(worker: int, caller: socket.socket) -> bytes:
    signalled, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, LEAVE_SIGNAL):
        signal.signal(number, do_nothing)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, LEAVE_SIGNAL])
    events = select.poll()
    events.register(signalled, select.POLLIN)
    events.register(caller, select.POLLIN)
    deadline = None
    while (ending := _reap_ended(worker)) is None:
        ready = dict(events.poll(deadline and max(10, 1000 * (deadline - time.monotonic()))))
        orphaned = signalled in ready and LEAVE_SIGNAL in os.read(signalled, 4096)
        if caller.fileno() in ready:
            try:
                os.kill(worker, caller.recv(1)[0])
            except (IndexError, ConnectionError):  # the end of the stream
                events.unregister(caller)
                orphaned = True
        if orphaned and deadline is None:
            os.kill(worker, LEAVE_SIGNAL)
            deadline = time.monotonic() + ORPHAN_SECONDS
        if deadline and time.monotonic() > deadline:
            os.kill(worker, signal.SIGKILL)
    return ending


def _reap_ended(worker: int) -> bytes | None:
    """Reap the children that have ended. If the worker is one, tell how it did."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == worker:
            with contextlib.suppress(OSError):  # first, or the group's id could be another's
                os.killpg(worker, signal.SIGKILL)
        _, status, usage = os.wait4(child.si_pid, 0)
        if child.si_pid == worker:
            return ENDED.pack(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
    return None


def _end_descendants() -> None:
    """A generation at a time: the children of those that are killed become ours."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises in the usual case, which saves reading /proc
            if not (killed := list(filter(_kill, procfs.children_of(os.getpid())))):
                return
            for child in killed:
                os.waitpid(child, 0)


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # it runs as another user
        return False
    return True
