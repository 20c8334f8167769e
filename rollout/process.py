"""A worker's operating-system process, as the parent sees it."""

import os
import time
from typing import NamedTuple

from rollout import children
from rollout._shm import Channel, Doorbell
from rollout._system import memory_file
from rollout.template import Template


class Process:
    def __init__(self, channel: Channel, doorbell: Doorbell, template: Template | None) -> None:
        self._notes = memory_file()  # where the worker writes its stack
        self._notes_read = 0
        shared = [channel.segment, channel.annex, doorbell.segment, doorbell.bell, self._notes]
        try:
            self.pid = (
                template.fork(shared) if template else children.spawn("rollout.worker_main", shared)
            )
        except BaseException:
            os.close(self._notes)
            raise

    @property
    def ended(self) -> bool:
        return children.has_ended(self.pid)

    def send_signal(self, number: int) -> None:
        children.send_signal(self.pid, number)

    def stack(self) -> str:
        """Where the worker is now. It answers from C, so also when it is stuck there."""
        self.send_signal(children.STACK_SIGNAL)
        deadline = time.monotonic() + 0.3
        while os.fstat(self._notes).st_size == self._notes_read and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)  # it writes word by word
        return self._new_notes() or "(The worker did not report its stack.)"

    def reap(self) -> tuple[int, str]:
        """End the worker and its children. Returns its exit code, and its stack if it crashed."""
        ending = children.reap(self.pid), self._new_notes()
        os.close(self._notes)
        return ending

    def _new_notes(self) -> str:
        notes = os.pread(self._notes, 1 << 20, self._notes_read)
        self._notes_read += len(notes)
        return notes.decode(errors="replace").partition("\nExtension modules:")[0].strip()


class Usage(NamedTuple):
    cpu_seconds: float
    resident_bytes: int


def usage_of(pid: int) -> Usage:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()  # from the third on; see proc(5)
    except (FileNotFoundError, ProcessLookupError):  # a caller that ignores SIGCHLD has no zombies
        return Usage(0, 0)
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"))
