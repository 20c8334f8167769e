"""A worker's operating-system process, as the parent sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from rollout._shm import Channel, Doorbell
from rollout._system import memory_file

STACK_SIGNAL = signal.SIGRTMAX - 1

# A group of its own keeps Ctrl-C from the worker, and lets one signal end all its children.
_BOOTSTRAP = """\
import os, sys
os.setpgid(0, 0)
numbers, sys.path[:], sys.argv[1:] = sys.argv[1], sys.argv[2:], []
from rollout.worker_main import main
main(*map(int, numbers.split()))"""

_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
_DEFAULTS = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "PYTHONHASHSEED": "0",  # or an env that loops over a set of names would not replay
    "PYTHONUNBUFFERED": "1",  # or what an env printed before it crashed would be lost
}


class Process:
    """A clean interpreter: it has run none of the caller's script, and shares none of its state."""

    def __init__(self, channel: Channel, doorbell: Doorbell) -> None:
        self._notes = memory_file()  # where the worker writes its stack
        self._notes_read = 0
        shared = [channel.segment, channel.annex, doorbell.segment, doorbell.bell, self._notes]
        numbers = " ".join(map(str, [os.getpid(), *shared]))
        # The worker inherits this mask, and lifts it once it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, STACK_SIGNAL])
        try:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, numbers, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                env=_DEFAULTS | os.environ,
            )
        except BaseException:
            os.close(self._notes)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._popen.pid

    @property
    def ended(self) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:  # the caller ignores SIGCHLD, or has reaped it
            return True

    def send_signal(self, number: int) -> None:
        # Not Popen's method: that reaps the worker, after which its group id could be reused.
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def stack(self) -> str:
        """Where the worker is now. It answers from C, so also when it is stuck there."""
        self.send_signal(STACK_SIGNAL)
        deadline = time.monotonic() + 0.3
        while os.fstat(self._notes).st_size == self._notes_read and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)  # it writes word by word
        return self._new_notes() or "(The worker did not report its stack.)"

    def reap(self) -> tuple[int, str]:
        """End the worker and its children. Returns its exit code, and its stack if it crashed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.send_signal(signal.SIGKILL)
        ending = self._popen.wait(), self._new_notes()
        os.close(self._notes)
        del self._popen  # now, since its __del__ would swallow a Ctrl-C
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
