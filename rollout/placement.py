"""Which CPU each worker runs on, and for how long it polls there."""

import contextlib
import os

from rollout._pace import Pace
from rollout.member import Member

_SHORT_ROUND_NS = 3e6  # the scheduler corrects a bad placement in about this time
_SETTLED_STEPS = 16  # by now an env has started its threads and children, which keep every CPU


class Placement:
    """Steps in only if there is exactly a worker per CPU, and rounds are short.

    Left alone, the scheduler moves two workers onto one CPU while the policy has another, and
    they then take turns there. So each gets a CPU of its own, unless that sharing is just right,
    because the caller is the bottleneck.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._cpus = sorted(os.sched_getaffinity(0))
        self._confined: dict[int, list[int]] = {}  # by pid

    def update(self, members: list[Member]) -> None:
        running = [member for member in members if not member.ended]
        confined = self._plan(running)
        for member in running:
            member.lane.channel.set_spin(self._pace.worker_spin_ns())
            pid = member.process.pid
            if confined.get(pid) != self._confined.get(pid):
                with contextlib.suppress(OSError):  # it has just died, or a sandbox forbids this
                    os.sched_setaffinity(pid, confined.get(pid, self._cpus))
        self._confined = confined

    def _plan(self, members: list[Member]) -> dict[int, list[int]]:
        cpus, pids = self._cpus, [member.process.pid for member in members]
        settled = all(member.lane.process_steps >= _SETTLED_STEPS for member in members)
        if not (settled and len(pids) == len(cpus) > 1 and self._pace.round_ns() < _SHORT_ROUND_NS):
            return {}
        if self._pace.caller_needs_a_cpu():
            return dict.fromkeys(pids, cpus[1:])
        return {pid: [cpu] for pid, cpu in zip(pids, cpus, strict=True)}
