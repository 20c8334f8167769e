"""One worker as the parent knows it: its envs, its link, its process and what went wrong."""

import contextlib
import copy
import time
from collections.abc import Sequence
from typing import Any

from rollout._os.process import Process
from rollout._os.signals import KILL_SIGNAL, LEAVE_SIGNAL, exit_in_words
from rollout._pool.settings import Settings
from rollout._pool.shard import Shard
from rollout._protocol.messages import Close, Failed
from rollout._protocol.record import write_message
from rollout._scheduler.state import EnvState, WorkerLink
from rollout._shm import Channel, Doorbell
from rollout._worker.slots import Phase
from rollout.errors import EnvError, WorkerDied, WorkerFailure

_CALL_GRACE_SECONDS = 3.0  # to get out of a call, when the caller does not care to wait


class WorkerHandle:
    def __init__(self, shard: Shard, settings: Settings, doorbell: Doorbell) -> None:
        self.shard = shard
        self.link = WorkerLink(Channel(), shard.groups)
        self.sizes: list[int | None] | None = None  # known once its envs are built
        self.last_needs_process = False
        self.closed: set[int] = set()  # the envs whose close() has returned
        self.unkept: dict[str, None] = {}  # the names of calls that a successor would not get
        self.errors: list[WorkerFailure] = []
        self.unfinished: str | None = None  # how it ended, if that was before its work was done
        self.ended = False
        self.replace = False  # another takes over when it has ended
        self.restarted = False  # its errors have been counted as a restart
        self.permanent = False  # a restart would fail in the same way
        self.left_at: float | None = None  # when it was asked to close
        self._close_timeout = self._patience = settings.close_timeout
        self._closing = 0, 0.0  # its count of calls in the phase of closing, and since when
        self._interrupted = False
        self.process: Any
        try:
            plan = shard.next_plan(settings)
            if settings.inline:
                from rollout._worker.inline import Inline  # it imports all that a worker does

                self.process = Inline(self.link.channel, doorbell, plan, shard.launcher.functions)
            else:
                self.tell(shard.launcher.start_message(plan))
                self.process = shard.launcher.launch(self.link.channel, doorbell)
                self.link.channel.close_segment()
        except BaseException:
            self.link.close()
            raise

    @property
    def envs(self) -> list[EnvState]:
        return [env for env in self.shard.envs if env.link is self.link]

    @property
    def ready(self) -> bool:
        return self.sizes is not None and not self.errors

    @property
    def busy(self) -> bool:
        building = self.sizes is None and not self.errors
        return not self.ended and (building or self.link.unanswered > 0)

    @property
    def has_unhandled_failure(self) -> bool:
        """Whether it has failed. An error in closing envs that have a successor is no failure."""
        return not self.restarted and any(error.phase != "close" for error in self.errors)

    def exceeds(self, memory_bound: int | None) -> bool:
        if memory_bound is None or not self.link.process_steps:
            return False
        return self.process.usage().resident_bytes > memory_bound

    def tell(self, message: Any) -> None:
        write_message(self.link.channel.commands, message)
        self.link.channel.wake()

    def fail(self, error: WorkerFailure, permanent: bool = False) -> None:
        self.errors.append(error)
        self.permanent |= permanent
        self.link.halted = True

    def leave(self, hastily: bool = False) -> None:
        """Ask the worker to close its envs and end, after the commands that it has."""
        if hastily:
            self._patience = min(_CALL_GRACE_SECONDS, self._close_timeout)
        if self.left_at is None:
            self.left_at = time.monotonic()
            if not self.ended:
                self.tell(Close())
                self.enforce_deadline()

    def enforce_deadline(self) -> None:
        """Press a worker that is slow to leave. Each env's close() has `close_timeout`."""
        if self.left_at is None or self.ended or not isinstance(self.process, Process):
            return
        now, (calls, _, phase) = time.monotonic(), self.link.channel.activity
        if phase == Phase.CLOSE and self._closing[0] != calls:
            self._closing = calls, now
        limit = self._close_timeout if phase == Phase.CLOSE else self._patience
        waited = now - (self._closing[1] if phase == Phase.CLOSE else self.left_at)
        if waited > limit:
            if self.unfinished is None and not self._has_died():
                why = f"close_timeout={limit:g}" if limit == self._close_timeout else f"{limit:g}"
                self.unfinished = f"was killed after {why} s\n{self.process.stack()}"
            self.process.send_signal(KILL_SIGNAL)
        elif phase == Phase.CLOSE or self._interrupted:
            return
        elif waited > limit / 2 or self.sizes is None:
            self._interrupted = True
            self.process.send_signal(LEAVE_SIGNAL)

    def reap(self) -> None:
        """Reap the worker. Unless it was asked to leave, that is a failure."""
        if self.ended:
            return
        self.ended = True
        exitcode, stack = self.process.reap()
        if isinstance(self.process, Process):
            self.shard.earlier_cpu_seconds += self.process.usage().cpu_seconds
        how = exit_in_words(exitcode)
        if self.left_at is None and not any(error.phase == "build" for error in self.errors):
            self.fail(self.death(WorkerDied, how, stack, exitcode))
        elif self.unfinished is None and self._unclosed() and not self._has_died():
            self.unfinished = f"{how}\n{stack}"

    def loss_at_end(self) -> str | None:
        """In words, what the worker did not get to finish once it was asked to leave."""
        if self.unfinished is None or self.sizes is None:
            return None
        worker = f"the worker of {envs_in_words(self.shard.env_ids())}"
        if unclosed := self._unclosed():
            loss = f"close() did not finish in env{'s' * (len(unclosed) > 1)} {unclosed}"
        else:
            loss = "all envs were closed, but a thread or exit handler did not finish"
        return f"{loss}: {worker} {self.unfinished}".strip()

    def _unclosed(self) -> list[int]:
        indices = [index for index in range(len(self.sizes or ())) if index not in self.closed]
        return [env_id for index in indices for env_id in self.shard.env_ids(index)]

    def _has_died(self) -> bool:
        return any(isinstance(error, WorkerDied) for error in self.errors)

    def kill(self, kind: type[WorkerDied], how: str, stack: str = "") -> None:
        self.fail(self.death(kind, how, stack, -KILL_SIGNAL))
        self.leave()
        if isinstance(self.process, Process) and not self.ended:
            self.process.send_signal(KILL_SIGNAL)

    def doing(self) -> tuple[str, str]:
        """The worker's phase, and that with its env in words. It may have written anything."""
        _, index, number = self.link.channel.activity
        phase = Phase(number) if number < len(Phase) else Phase.IDLE
        if phase in (Phase.IDLE, Phase.CLOSE) or index >= len(self.shard.factories):
            return ("build", "starting") if self.sizes is None else ("idle", "idle")
        name = phase.name.lower()
        return name, f"in {name} of {envs_in_words(self.shard.env_ids(index))}"

    def death(self, kind: type[WorkerDied], how: str, stack: str, exitcode: int) -> WorkerDied:
        phase, doing = self.doing()
        env_ids = self.shard.env_ids()
        message = f"the worker of {envs_in_words(env_ids)} {how} while {doing}\n\n{stack}"
        error = kind(message.strip(), env_ids, phase)
        error.exitcode = exitcode
        return error

    def cause_of_end(self) -> WorkerFailure:
        return self.errors[0] if self.errors else self.death(WorkerDied, "ended", "", 0)

    def env_error(self, failed: Failed) -> EnvError:
        env_ids, phase = self.shard.env_ids(failed.env), Phase(failed.phase).name.lower()
        message = f"{envs_in_words(env_ids)} failed in {phase}: {failed.summary}"
        if failed.summary.startswith("bdb.BdbQuit"):
            message += " (a debugger has no terminal in a worker; pass num_workers=0)"
        error = EnvError(f"{message}\n\nIn the worker:\n{failed.traceback}", env_ids, phase)
        if failed.error is not None:
            with contextlib.suppress(Exception):  # the traceback has all that matters
                error.__cause__ = failed.error.unpack()
        return error


def envs_in_words(env_ids: Sequence[int]) -> str:
    return f"env {env_ids[0]}" if len(env_ids) == 1 else f"envs {env_ids[0]} to {env_ids[-1]}"


def combined(errors: Sequence[WorkerFailure], preface: str = "") -> WorkerFailure:
    """A copy of the first error, telling of all. Only the first few keep their tracebacks."""
    first = copy.copy(errors[0])
    first.__cause__ = errors[0].__cause__
    texts = [str(e) if i < 4 else str(e).partition("\n")[0] for i, e in enumerate(errors)]
    count = f"{len(errors)} failures. " if len(errors) > 1 else ""
    first.args = (preface + count + "\n".join(texts),)
    first.env_ids = sorted({env_id for error in errors for env_id in error.env_ids})
    return first
