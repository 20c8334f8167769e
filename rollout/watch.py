"""Notices a worker that stands still."""

import time
import warnings
from dataclasses import dataclass

from rollout.errors import StallWarning, StepTimeout
from rollout.member import Member

STALL_SECONDS = 60.0
_LONGEST_NAP = 0.25  # of the selector between two looks, with room to spare


@dataclass
class Standstill:
    progress: tuple[int, ...]
    seconds: float = 0.0
    warned: bool = False


class Watch:
    """Samples each worker's count of calls, so that workers never have to read a clock for it."""

    def __init__(self, step_timeout: float | None) -> None:
        self._step_timeout = step_timeout
        self._standing: dict[Member, Standstill] = {}
        self._clocks = time.monotonic(), time.process_time()

    def check(self, awaited: list[Member]) -> None:
        elapsed, before = self._elapsed(), self._standing
        self._standing = {}
        for member in awaited:
            # With its answers counted, a worker that has not woken up yet is not still in the
            # call that we last saw.
            channel = member.lane.channel
            progress = channel.activity[0], member.lane.process_steps, channel.replies.count
            still = before.get(member)
            if still is None or still.progress != progress:
                still = Standstill(progress)
            else:
                still.seconds += elapsed
            self._standing[member] = still
        for member, still in self._standing.items():
            if still.seconds:
                self._judge(member, still)

    def _elapsed(self) -> float:
        """Seconds since the last look, less those for which the job may have been suspended."""
        (wall, cpu), self._clocks = self._clocks, (time.monotonic(), time.process_time())
        return min(self._clocks[0] - wall, self._clocks[1] - cpu + _LONGEST_NAP)

    def _judge(self, member: Member, still: Standstill) -> None:
        phase, doing = member.doing()
        timeout = None if phase in ("build", "call") else self._step_timeout
        if timeout is not None and still.seconds > timeout:
            how = f"was killed after step_timeout={timeout:g} s"
            member.kill(StepTimeout, how, member.process.stack())
        elif still.seconds > STALL_SECONDS and not still.warned:
            still.warned = True
            message = f"a worker has been {doing} for {still.seconds:.0f} s"
            warnings.warn(f"{message}\n{member.process.stack()}", StallWarning, stacklevel=1)
