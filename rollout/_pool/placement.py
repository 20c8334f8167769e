"""Which CPU each worker runs on, and for how long it polls there."""

from bisect import bisect

from rollout._os.cpus import allowed_cpus, current_cpu
from rollout._pool.worker_handle import WorkerHandle
from rollout._scheduler.batch_sizer import BatchSizer

_SHORT_ROUND_NS = 3e6  # the scheduler corrects a bad placement in about this time


class Placement:
    """Steps in only if there is exactly a worker per CPU, and rounds are short.

    Left alone, the scheduler moves two workers onto one CPU while the policy has another, and
    they then take turns there. So each gets a CPU of its own, unless that sharing is just right,
    because the caller is the bottleneck. A worker moves back there when it has been moved away.
    It is never pinned, which its envs' threads and children would inherit.

    The CPUs are counted from the caller's. The scheduler spreads the callers of several pools, so
    they neither keep the same CPU free nor put their busiest workers on the same one.
    """

    def __init__(self, sizer: BatchSizer) -> None:
        self._sizer = sizer
        self._cpus = allowed_cpus()
        self._first: int | None = None  # where in `_cpus` the first worker is

    def update(self, workers: list[WorkerHandle]) -> None:
        sizer, cpus = self._sizer, self._cpus
        channels = [worker.link.channel for worker in workers if not worker.ended]
        placing = len(channels) == len(cpus) > 1 and sizer.round_ns() < _SHORT_ROUND_NS
        placing &= not sizer.shared
        keeping_off = placing and sizer.caller_needs_a_cpu()
        if not placing:
            self._first = None
        elif keeping_off or self._first is None:  # workers with a CPU each would chase the caller
            self._first = bisect(cpus, current_cpu())
        for number, channel in enumerate(channels):
            channel.set_spin(sizer.worker_spin_ns())
            if self._first is None:
                channel.set_cpu(None)
            elif keeping_off:
                channel.set_cpu(cpus[self._first - 1], onto=False)
            else:  # the last worker, which has the fewest envs, gets the caller's
                channel.set_cpu(cpus[(self._first + number) % len(cpus)])
