"""How the learner, the actors and their workers share this machine's CPUs."""

from typing import NamedTuple

from rollout._os.cpus import usable_cpus
from rollout._pool.pool import Pool


class Share(NamedTuple):
    """One actor's part of the machine."""

    cpus: int  # that its pool counts on
    workers: int  # by default
    alone: bool  # nothing else of the run is busy while it collects
    polls: bool  # whether it and its workers poll before they sleep

    def apply(self, pool: Pool) -> None:
        """A pool takes the whole machine for its own, unless it is told otherwise."""
        sizer = pool.core.scheduler.sizer
        sizer.cpus = self.cpus
        sizer.shared, sizer.crowded = not self.alone, not self.polls


def share_of(actors: int, lag: int, cpus_per_actor: int | None = None) -> Share:
    """No CPU is set aside for the learner: it would be idle whenever the envs are the slower part.

    A worker that polls on a CPU where the learner is busy loses a whole time slice.
    """
    cpus = usable_cpus()
    own = cpus_per_actor or -(-cpus // actors)
    learner_has_a_cpu = actors * (own + 1) < cpus
    return Share(own, own, alone=actors == 1 and not lag, polls=not lag or learner_has_a_cpu)
