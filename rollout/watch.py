"""Notices a worker that stands still."""

import time
import warnings
from weakref import WeakKeyDictionary

from rollout.errors import StallWarning, StepTimeout
from rollout.member import Member

STALL_SECONDS = 60.0


class Watch:
    """Samples each worker's count of calls, so that workers never have to read a clock for it."""

    def __init__(self, step_timeout: float | None) -> None:
        self._step_timeout = step_timeout
        # The count, since when it has stood, and whether we have warned of it.
        self._seen: WeakKeyDictionary[Member, tuple[int, float, bool]] = WeakKeyDictionary()

    def check(self, member: Member, awaited: bool) -> None:
        calls, now = member.lane.channel.activity[0], time.monotonic()
        before, since, warned = self._seen.get(member, (None, now, False))
        if not awaited:
            self._seen.pop(member, None)
            return
        if calls != before:
            self._seen[member] = calls, now, False
            return
        phase, doing = member.doing()
        timeout = None if phase in ("build", "call") else self._step_timeout
        if timeout is not None and now - since > timeout:
            how = f"was killed after step_timeout={timeout:g} s"
            member.kill(StepTimeout, how, member.process.stack())
        elif now - since > STALL_SECONDS and not warned:
            self._seen[member] = calls, since, True
            message = f"a worker has been {doing} for {now - since:.0f} s"
            warnings.warn(f"{message}\n{member.process.stack()}", StallWarning, stacklevel=1)
