"""A worker's parent. It passes signals on, and ends all that the worker leaves behind.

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

from rollout._os.backend import descendants
from rollout._os.signals import LEAVE_SIGNAL, do_nothing

STARTED = struct.Struct("q")  # the worker's id, or minus the errno of its fork
ENDED = struct.Struct("qd")  # its exit code and CPU seconds
ORPHAN_SECONDS = 3.0  # that a worker has to close its envs once the caller is gone


def run(caller: socket.socket, work: Callable[[int], None], descriptors: list[int]) -> None:
    """Fork a worker that owns `descriptors`, and outlive it. Returns only in the worker.

    `work` gets the reaper's id.
    """
    reaper, family = os.getpid(), descendants.Descendants()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        worker = os.fork()
    except OSError as error:
        caller.send(STARTED.pack(-(error.errno or 1)))
        os._exit(1)
    if not worker:
        caller.close()
        os.setpgid(0, 0)
        return work(reaper)
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            caller.send(STARTED.pack(worker))
        ending = _wait_for(worker, caller, family)
        family.end()
        caller.send(ending)
    finally:
        os._exit(0)


def _wait_for(worker: int, caller: socket.socket, family: descendants.Descendants) -> bytes:
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, LEAVE_SIGNAL):
        signal.signal(number, do_nothing)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, LEAVE_SIGNAL])
    events = select.poll()
    events.register(signalled, select.POLLIN)
    events.register(caller, select.POLLIN)
    deadline, pause = None, family.note()
    while (ending := _reap_ended(worker)) is None:
        if deadline:
            pause = max(0.01, deadline - time.monotonic())
        ready = dict(events.poll(pause and 1000 * pause))
        pause = family.note()  # before a signal ends the worker, which cuts their link to it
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
    while True:
        child, status, usage = os.wait4(-1, os.WNOHANG)
        if not child:
            return None
        if child == worker:
            with contextlib.suppress(OSError):  # its id stays taken while the group has members
                os.killpg(worker, signal.SIGKILL)
            return ENDED.pack(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
