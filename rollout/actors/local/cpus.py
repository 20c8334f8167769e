"""How the learner, the actors and their workers share this machine's CPUs."""

from typing import NamedTuple

from rollout._os.cpus import usable_cpus
from rollout._pool.pool import Pool
from rollout._pool.worker_handle import WorkerHandle
from rollout._scheduler.batch_sizer import BatchSizer


class Share(NamedTuple):
    """One actor's part of the machine."""

    cpus: int  # that its pool counts on
    workers: int  # by default
    alone: bool  # nothing else of the run is busy while it collects
    polls: bool  # whether its workers poll for their actions before they sleep

    def apply(self, pool: Pool) -> None:
        """A pool takes the whole machine for its own, unless it is told otherwise."""
        sizer = pool.core.scheduler.sizer
        sizer.cpus = self.cpus
        if not self.alone:
            pool.core.supervisor._placement = _Unplaced(sizer, self.polls)  # type: ignore[assignment]


def share_of(actors: int, lag: int, cpus_per_actor: int | None = None) -> Share:
    """No CPU is set aside for the learner: it would be idle whenever the envs are the slower part.

    A worker that polls on a CPU where the learner is busy loses a whole time slice.
    """
    cpus = usable_cpus()
    own = cpus_per_actor or -(-cpus // actors)
    learner_has_a_cpu = actors * (own + 1) < cpus
    return Share(own, own, alone=actors == 1 and not lag, polls=not lag or learner_has_a_cpu)


class _Unplaced(NamedTuple):
    """For the pool's `Placement`, which would choose the same CPUs in every actor."""

    sizer: BatchSizer
    polls: bool

    def update(self, workers: list[WorkerHandle]) -> None:
        for worker in workers:
            if not worker.ended:
                worker.link.channel.set_spin(self.sizer.worker_spin_ns() * self.polls)
                worker.link.channel.set_cpu(None)
