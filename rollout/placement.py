"""Which CPU each worker runs on."""

import contextlib
import os


class Placement:
    """With exactly a worker per CPU, each gets its own. Otherwise the scheduler decides.

    Left alone, the scheduler moves two workers onto one CPU while the policy has another, and
    they then take turns there. The threads and children of an env's build keep every CPU.
    """

    def __init__(self) -> None:
        self._cpus = sorted(os.sched_getaffinity(0))
        self._pinned: list[int] = []

    def update(self, pids: list[int]) -> None:
        """Called with the workers that have built their envs."""
        pinned = pids if len(pids) == len(self._cpus) else []
        if pinned == self._pinned:
            return
        for index, pid in enumerate(pids):
            with contextlib.suppress(OSError):  # it has just died, or a sandbox forbids this
                os.sched_setaffinity(pid, [self._cpus[index]] if pinned else self._cpus)
        self._pinned = pinned
