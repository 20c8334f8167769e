"""Ends all that a worker has started.

Its reaper is a subreaper, so a simulator that makes itself a daemon stays the reaper's descendant.
"""

import contextlib
import os
import signal

from rollout._os.linux.procfs import stat
from rollout._os.system import adopt_orphans


class Descendants:
    """Those of the reaper, which makes this before it forks its worker."""

    def __init__(self) -> None:
        adopt_orphans()

    def note(self) -> float | None:
        """Remember those that there are. Returns in how many seconds to do so again, if ever."""
        return None

    def end(self) -> None:
        """A generation at a time: the children of those that are killed become ours."""
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-1, os.WNOHANG)  # raises in the usual case, which saves reading /proc
                if not (killed := list(filter(_kill, _children()))):
                    return
                for child in killed:
                    os.waitpid(child, 0)


def _children() -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if stat(pid)[1:2] == [str(os.getpid())]]


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # it runs as another user
        return False
    return True
