"""Ends all that a worker has started, where an orphan loses its link to its ancestors.

A descendant is known by a variable in its environment, or by having been seen below one.
"""

import contextlib
import os
import time

import psutil

from rollout._os.environment import mark_descendants

_LEAST_PAUSE = 0.5
_MOST_COST = 0.005  # the share of time spent on looking, which takes longer with more processes


class Descendants:
    def __init__(self) -> None:
        self._variable = mark_descendants()
        self._seen: set[psutil.Process] = set()

    def note(self) -> float | None:
        began = time.process_time()
        self._seen = {process for process in self._seen if _is_alive(process)}
        below: set[psutil.Process] = set()
        for process in (psutil.Process(), *self._seen):
            if process not in below:
                with contextlib.suppress(psutil.Error):
                    below.update(process.children(recursive=True))
        self._seen |= below
        return max(_LEAST_PAUSE, (time.process_time() - began) / _MOST_COST)

    def end(self) -> None:
        """Until none is left, since each may start another just before it is killed."""
        while True:
            self._seen.update(filter(self._has_variable, psutil.process_iter()))
            self.note()
            if not list(filter(_kill, filter(_is_alive, self._seen))):
                return
            time.sleep(0.005)

    def _has_variable(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return self._variable in process.environ() and process.pid != os.getpid()
        return False


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):  # it has ended, or runs as another user
        process.kill()
        return True
    return False
