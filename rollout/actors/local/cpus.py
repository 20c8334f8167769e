"""How the learner, the actors and their workers share this machine's CPUs."""

from typing import NamedTuple

from rollout._os.cpus import usable_cpus
from rollout._pool.pool import Pool


class Share(NamedTuple):
    """One actor's part of the machine."""

    workers: int  # by default
    cpus: int  # that its pool may count on
    alone: bool  # whether nothing else of the run is busy while it collects

    def apply(self, pool: Pool) -> None:
        """A pool takes the whole machine for its own, unless it is told otherwise."""
        pool.core.scheduler.sizer.cpus = self.cpus
        if not self.alone:  # the CPUs that it would choose are also the others'
            pool.core.supervisor._placement._cpus = []


def share_of(actors: int, lag: int, cpus_per_actor: int | None = None) -> Share:
    cpus = cpus_per_actor or -(-usable_cpus() // actors)
    return Share(workers=cpus, cpus=cpus, alone=actors == 1 and not lag)
