"""The selector loop: sleeps until enough process steps are in, or a worker needs attention.

It also wakes every 50 ms, to look for workers that have died or stand still.
"""

import math
import time
from collections.abc import Callable

from rollout._scheduler.scheduler import Scheduler


class Selector:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def wait(
        self, missing: Callable[[], int], attend: Callable[[], None], timeout: float | None = None
    ) -> bool:
        """Until `missing`, which polls the rings, counts no more. False after `timeout` seconds."""
        scheduler = self._scheduler
        doorbell = scheduler.doorbell
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            count = missing()
            if scheduler.attention:
                attend()
                continue
            if not count:
                return True
            if scheduler.run_inline is not None:
                scheduler.run_inline()
            elif (remaining := deadline - time.monotonic()) <= 0:
                return False
            elif doorbell.arm(count):
                doorbell.sleep(min(scheduler.nap(), remaining))
