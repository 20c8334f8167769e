"""Keeps a forked copy of the parent, such as a DataLoader's worker, away from its pools."""

from rollout._os import register_at_fork
from rollout._scheduler.scheduler import Scheduler
from rollout.errors import UsageError

owned: set[Scheduler] = set()  # of the pools that this very process has open


def _before_fork() -> None:
    # The child's copies of batches must not point into rings that go on being written.
    for scheduler in list(owned):
        for link in list(scheduler.links):
            link.detach()


def _in_child() -> None:
    for scheduler in owned:
        scheduler.refusal = UsageError("the pool belongs to the process that this one forked from")
    owned.clear()


register_at_fork(before=_before_fork, after_in_child=_in_child)
