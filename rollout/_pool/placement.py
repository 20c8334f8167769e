"""Which CPU each worker runs on, and for how long it polls there."""

from rollout._os.cpus import allowed_cpus
from rollout._pool.worker_handle import WorkerHandle
from rollout._scheduler.batch_sizer import BatchSizer

_SHORT_ROUND_NS = 3e6  # the scheduler corrects a bad placement in about this time


class Placement:
    """Steps in only if there is exactly a worker per CPU, and rounds are short.

    Left alone, the scheduler moves two workers onto one CPU while the policy has another, and
    they then take turns there. So each gets a CPU of its own, unless that sharing is just right,
    because the caller is the bottleneck. A worker moves back there when it has been moved away.
    It is never pinned, which its envs' threads and children would inherit.
    """

    def __init__(self, sizer: BatchSizer) -> None:
        self._sizer = sizer
        self._cpus = allowed_cpus()

    def update(self, workers: list[WorkerHandle]) -> None:
        sizer, cpus = self._sizer, self._cpus
        channels = [worker.link.channel for worker in workers if not worker.ended]
        placing = len(channels) == len(cpus) > 1 and sizer.round_ns() < _SHORT_ROUND_NS
        for number, channel in enumerate(channels):
            channel.set_spin(sizer.worker_spin_ns())
            if placing and sizer.caller_needs_a_cpu():
                channel.set_cpu(cpus[0], onto=False)
            else:
                channel.set_cpu(cpus[number] if placing else None)
