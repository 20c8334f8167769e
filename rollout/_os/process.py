"""A worker's operating-system process, as the caller sees it through the worker's reaper."""

import contextlib
import os
import select
import signal
import socket
import time

from rollout._os.backend import files, processes
from rollout._os.fork_server import PATIENCE_SECONDS, SILENT, ForkServer
from rollout._os.reaper import ENDED, STARTED
from rollout._os.signals import STACK_SIGNAL
from rollout._os.system import NO_SIGPIPE
from rollout._os.usage import Usage

_REAP_SECONDS = 5.0  # a process that is stuck in a driver cannot be killed


class Process:
    """A new worker, which gets `shared` and a file for its stack as its descriptors."""

    def __init__(self, server: ForkServer, shared: list[int]) -> None:
        self._inherited_bytes = server.inherited_bytes
        self._ending: tuple[int, float] | None = None
        self._notes_read = 0
        with contextlib.ExitStack() as undo:
            self._notes = files.memory_file()
            undo.callback(os.close, self._notes)
            self._reaper, theirs = socket.socketpair()
            undo.enter_context(self._reaper).setblocking(False)
            with theirs:
                server.request([theirs.fileno(), *shared, self._notes])
            if not (started := self._receive(STARTED.size, PATIENCE_SECONDS)):
                raise ConnectionError(SILENT)
            (self.pid,) = STARTED.unpack(started)
            if self.pid < 0:
                raise OSError(-self.pid, os.strerror(-self.pid))
            undo.pop_all()

    @property
    def ended(self) -> bool:
        return self._wait(0)

    def usage(self) -> Usage:
        """Memory that a forked worker shares with the caller is not its own."""
        if self._ending is not None:
            return Usage(self._ending[1], 0)
        cpu_seconds, resident = processes.usage_of(self.pid)
        return Usage(cpu_seconds, max(resident - self._inherited_bytes, 1))

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # it has ended
            self._reaper.send(bytes([number]), NO_SIGPIPE)

    def stack(self) -> str:
        """Where the worker is now. It answers from C, so also when it is stuck there."""
        self.send_signal(STACK_SIGNAL)
        deadline = time.monotonic() + 0.3
        while os.fstat(self._notes).st_size == self._notes_read and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)  # it writes word by word
        return self._new_notes() or "(The worker did not report its stack.)"

    def reap(self) -> tuple[int, str]:
        """End the worker and its descendants. Returns its exit code, and any crash's stack."""
        self.send_signal(signal.SIGKILL)
        if not self._wait(_REAP_SECONDS):
            self._kill_group()
        assert self._ending is not None
        notes = self._new_notes()
        self._reaper.close()
        os.close(self._notes)
        return self._ending[0], notes

    def _wait(self, seconds: float) -> bool:
        if self._ending is None and (ended := self._receive(ENDED.size, seconds)) is not None:
            if ended:
                self._ending = ENDED.unpack(ended)
            else:  # the reaper was killed, and the worker with it
                self._kill_group()
        return self._ending is not None

    def _receive(self, size: int, seconds: float) -> bytes | None:
        events = select.poll()
        events.register(self._reaper, select.POLLIN)
        if not events.poll(1000 * seconds):
            return None
        try:
            return self._reaper.recv(size)
        except ConnectionResetError:  # it has left a signal unread, and its message comes next
            return self._reaper.recv(size)

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self._ending = -signal.SIGKILL, 0.0

    def _new_notes(self) -> str:
        notes = os.pread(self._notes, 1 << 20, self._notes_read)
        self._notes_read += len(notes)
        return notes.decode(errors="replace").partition("\nExtension modules:")[0].strip()
