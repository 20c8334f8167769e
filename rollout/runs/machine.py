"""Who uses this machine's CPUs: the run, or other programs."""

import os
import time
from typing import NamedTuple

from rollout._os.backend import machine, processes
from rollout._os.cpus import allowed_cpus, usable_cpus

_MOST_COST = 0.01  # the share of time spent on readings, which take longer with more processes


class Reading(NamedTuple):
    seconds: float
    others_seconds: float  # of CPU time, on the CPUs that the run may use
    queued_seconds: dict[int, float]  # by process of the run: ready, but without a CPU


class Machine:
    """The run is this process and all below it, so also simulators that its envs have started."""

    def __init__(self) -> None:
        self._latest = Reading(0, 0, {})
        self._due = 0.0

    def read(self) -> Reading:
        now, began = time.monotonic(), time.thread_time()
        if now >= self._due:
            pids = processes.family_of(os.getpid())
            others = machine.busy_seconds() - sum(map(processes.spent_seconds, pids))
            queued = {pid: processes.queued_seconds(pid) for pid in pids}
            self._latest = Reading(now, others, queued)
            self._due = now + (time.thread_time() - began) / _MOST_COST
        return self._latest


def contention(before: Reading, after: Reading) -> tuple[float, float]:
    """The share of the run's CPUs that others held, and the most of its time a process queued."""
    if not (seconds := after.seconds - before.seconds):
        return 0, 0
    # Under a quota, others may fill the CPUs beyond it at no cost to the run.
    free = len(allowed_cpus()) - (after.others_seconds - before.others_seconds) / seconds
    earlier = before.queued_seconds
    queued = max((now - earlier.get(pid, now) for pid, now in after.queued_seconds.items()))
    return min(max(1 - free / usable_cpus(), 0), 1), min(queued / seconds, 1)
