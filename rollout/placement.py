"""Which CPU each worker runs on."""

import contextlib
import os

from rollout.member import Member

_SHORT_ROUND_NS = 3e6  # the scheduler corrects a bad placement in about this time
_SETTLED_STEPS = 16  # by now an env has started its threads and children, which keep every CPU


class Placement:
    """Gives each worker a CPU of its own, if there are as many of both and rounds are short.

    Left alone, the scheduler moves two workers onto one CPU while the policy has another, and
    they then take turns there.
    """

    def __init__(self) -> None:
        self._cpus = sorted(os.sched_getaffinity(0))
        self._pinned: list[int] = []

    def update(self, members: list[Member], round_ns: float) -> None:
        running = [member for member in members if not member.ended]
        pids = [member.process.pid for member in running]
        settled = all(member.lane.process_steps >= _SETTLED_STEPS for member in running)
        pin = settled and len(pids) == len(self._cpus) and round_ns < _SHORT_ROUND_NS
        pinned = pids if pin else []
        if pinned == self._pinned:
            return
        for index, pid in enumerate(pids):
            with contextlib.suppress(OSError):  # it has just died, or a sandbox forbids this
                if pin or pid in self._pinned:
                    os.sched_setaffinity(pid, [self._cpus[index]] if pin else self._cpus)
        self._pinned = pinned
