"""Ends all that a worker has started.

Its reaper is a subreaper, so a simulator that makes itself a daemon stays the reaper's descendant.
Where a sandbox forbids that, as older gVisor does, a variable in the environment marks them.
"""

import contextlib
import os
import signal
import time

from rollout._os.environment import mark_descendants
from rollout._os.linux.procfs import read, stat
from rollout._os.system import adopt_orphans


class Descendants:
    """Those of the reaper, which makes this before it forks its worker."""

    def __init__(self) -> None:
        self._variable = None if adopt_orphans() else mark_descendants()

    def note(self) -> float | None:
        """Remember those that there are. Returns in how many seconds to do so again, if ever."""
        return None

    def end(self) -> None:
        """A generation at a time: the children of those that are killed become ours."""
        while self._variable and list(filter(_kill, _marked(self._variable))):
            time.sleep(0.005)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, os.WNOHANG)  # raises in the usual case, which saves reading /proc
                if not (killed := list(filter(_kill, _children()))):
                    return
                for child in killed:
                    os.waitpid(child, 0)


def _others() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}


def _children() -> list[int]:
    return [pid for pid in _others() if stat(pid)[1:2] == [str(os.getpid())]]


def _marked(variable: str) -> list[int]:
    return [pid for pid in _others() if variable in read(f"/proc/{pid}/environ")]


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (PermissionError, ProcessLookupError):  # it runs as another user, or has ended
        return False
    return True
