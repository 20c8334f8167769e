"""A worker inside the caller's process, for `num_workers=0`."""

import math
import os

from rollout._os import dup
from rollout._os.backend import processes
from rollout._os.interrupts import Deferral
from rollout._os.usage import Usage
from rollout._protocol.messages import Functions, Plan
from rollout._shm import Channel, Doorbell
from rollout._worker.generators import Generators
from rollout._worker.worker import Worker


class Inline:
    """Runs the same worker code over the same rings, whenever the caller would otherwise wait."""

    def __init__(
        self, channel: Channel, doorbell: Doorbell, plan: Plan, functions: Functions
    ) -> None:
        self.pid = os.getpid()
        self.ended = False
        self._channel = Channel(dup(channel.segment), dup(channel.overflow))
        self._worker = Worker(self._channel, doorbell)
        self._plan: Plan | None = plan
        self._functions = functions
        self._generators = Generators()

    def run(self) -> None:
        if self.ended:
            return
        with Deferral():
            # The envs get global generators of their own, as they would in a process.
            self._generators.swap()
            try:
                plan, self._plan = self._plan, None
                failed = plan is not None and not self._worker.build(plan, self._functions)
                if failed or self._worker.serve(forever=False):
                    self._worker.close_envs(math.inf)
                    self.ended = True
            finally:
                self._generators.swap()
        interrupt, self._worker.interrupt = self._worker.interrupt, None
        if interrupt is not None:  # the env's failure is for the next call to tell
            raise interrupt

    def usage(self) -> Usage:
        return processes.usage_of(self.pid)

    def reap(self) -> tuple[int, str]:
        self._channel.close()
        return 0, ""
