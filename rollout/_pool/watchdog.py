"""Notices a worker that stands still."""

import time
import warnings
from dataclasses import dataclass

from rollout._pool.worker_handle import WorkerHandle
from rollout.errors import StallWarning, StepTimeout

STALL_SECONDS = 60.0
_LONGEST_NAP = 0.25  # of the selector between two looks, with room to spare


@dataclass
class Stall:
    progress: tuple[int, ...]
    seconds: float = 0.0
    warned: bool = False


class Watchdog:
    """Samples each worker's count of calls, so that workers never have to read a clock for it."""

    def __init__(self, step_timeout: float | None) -> None:
        self._step_timeout = step_timeout
        self._standing: dict[WorkerHandle, Stall] = {}
        self._clocks = time.monotonic(), time.process_time()

    def check(self, awaited: list[WorkerHandle]) -> None:
        elapsed, before = self._elapsed(), self._standing
        self._standing = {}
        for worker in awaited:
            # With its answers counted, a worker that has not woken up yet is not still in the
            # call that we last saw.
            channel = worker.link.channel
            progress = channel.activity[0], worker.link.process_steps, channel.replies.count
            still = before.get(worker)
            if still is None or still.progress != progress:
                still = Stall(progress)
            else:
                still.seconds += elapsed
            self._standing[worker] = still
        for worker, still in self._standing.items():
            if still.seconds:
                self._handle(worker, still)

    def _elapsed(self) -> float:
        """Seconds since the last look, less those for which the job may have been suspended."""
        (wall, cpu), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        return min(self._clocks[0] - wall, self._clocks[1] - cpu + _LONGEST_NAP)

    def _handle(self, worker: WorkerHandle, still: Stall) -> None:
        phase, doing = worker.doing()
        timeout = None if phase in ("build", "call") else self._step_timeout
        if timeout is not None and still.seconds > timeout:
            how = f"was killed after step_timeout={timeout:g} s"
            worker.kill(StepTimeout, how, worker.process.stack())
        elif still.seconds > STALL_SECONDS and not still.warned:
            still.warned = True
            message = f"a worker has been {doing} for {still.seconds:.0f} s"
            warnings.warn(f"{message}\n{worker.process.stack()}", StallWarning, stacklevel=1)
