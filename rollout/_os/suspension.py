"""Notices a process that has been stopped by a signal."""

import time

from rollout._os.backend import processes

_LONGEST_GAP = 0.25  # between two looks; beyond that, the whole job may have been suspended


class Suspension:
    def __init__(self) -> None:
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def seconds(self, pid: int) -> float:
        """For how long it has been found stopped at every look."""
        before, self._looked_at = self._looked_at, time.monotonic()
        stopped = processes.is_stopped(pid)
        self._seconds = stopped * (self._seconds + min(self._looked_at - before, _LONGEST_GAP))
        return self._seconds
