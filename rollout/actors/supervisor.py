"""Looks after the actors: starts them, waits for their replies, and deals with their loss."""

import contextlib
import math
import os
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rollout._pool.arguments import count, restart_limit, seconds
from rollout._pool.settings import CLOSE_TIMEOUT
from rollout.actors.actor_handle import ActorHandle, Call, Lost
from rollout.actors.spec import RunSeed, words_of
from rollout.errors import RestartWarning, StallWarning, UsageError, WorkerDied

POLL_SECONDS = 0.1  # so that Ctrl-C is not held for long
_PING_SECONDS = 2.0

Check = Callable[[], object]  # called while waiting, and raises to stop it
HandleT = TypeVar("HandleT", bound=ActorHandle)


class Settings(NamedTuple):
    actors: int
    seed: RunSeed
    lag: int
    max_restarts: int | None  # None when losses are raised
    close_timeout: float

    @classmethod
    def of(cls, actors: int, options: dict[str, Any]) -> "Settings":
        """From a collector's keywords."""
        if (seed := options.get("seed")) is None:
            seed = np.random.SeedSequence()
        elif not isinstance(seed, np.random.SeedSequence):
            seed = count("seed", seed, 0, np.inf)
        close_timeout = seconds("close_timeout", options.get("close_timeout", CLOSE_TIMEOUT))
        return cls(
            count("actors", actors),
            seed,
            count("lag", options.get("lag", 0), 0),
            restart_limit(options.get("on_failure", "raise"), options.get("max_restarts", 10)),
            math.inf if close_timeout is None else close_timeout,
        )


class Supervisor(Generic[HandleT]):
    """A subclass says where actors run, and how values reach them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.actors: list[HandleT] = []
        self.restarts = self.resumes = 0
        self.seed = settings.seed  # since the last resume
        self.root_seed = words_of(settings.seed)
        self.refusal: Exception | None = None
        self.closed = False
        self.owner = os.getpid()
        self._spec: Any = None  # what `Actor.start` gets
        self._answered_at = 0.0  # when actors that are closing last showed that they are there

    def put(self, value: Any) -> Any:
        """A reference to a copy of `value`, which any actor can fetch."""
        raise NotImplementedError

    def within(self, seconds: float, references: list[Any], enough: int) -> set[Any]:
        """Those that are ready, once there are `enough` or the time is up."""
        raise NotImplementedError

    def owned(self, value: Any) -> Any:
        """An actor's value, with arrays that the caller may write to."""
        return value

    def refresh_stats(self) -> None:
        """Every reply brings them. Asking for more is for actors that are near."""
        self.receive_accesses(0)

    def _place(self, actors: list[HandleT], check: Check) -> None:
        """Give each a process that runs, or give up."""
        raise NotImplementedError

    def _end(self) -> list[Exception]:
        """`_close_pools`, and then end the processes."""
        raise NotImplementedError

    def start(self, check: Check) -> None:
        """Give a pool to each actor that has none: all at first, later the replacements."""
        while True:
            if self.refusal is not None:
                raise self.refusal
            idle = [actor for actor in self.actors if not actor.started]
            if not idle:
                return
            self._place(idle, check)
            if self.refusal is None:
                # Ids follow from the size of the first pool, which shows only once it is built.
                self._build(idle if self.actors[0].env_ids else self.actors[:1], check)

    def receive_any(self, calls: dict[HandleT, Call], check: Check) -> None:
        """Take in those of the calls that are back. It waits a short while for one."""
        for actor in self.ready(calls, check):
            self.receive(actor, calls[actor])

    def ready(self, calls: dict[HandleT, Call], check: Check) -> list[HandleT]:
        """An actor whose call is back, or after a short while none."""
        check()
        if self.closed:  # by a signal handler
            raise UsageError("the collector is closed")
        ready = self.within(POLL_SECONDS, [call.reference for call in calls.values()], 1)
        return [actor for actor, call in calls.items() if call.reference in ready]

    def receive(self, actor: HandleT, call: Call) -> None:
        """Take in a call that is ready. A loss is acted on at the next `start`."""
        try:
            actor.resolve(call)
        except Lost as lost:
            self._lose(actor, lost)

    def receive_accesses(self, seconds: float) -> None:
        """Take in those that are back. It waits this long for each actor's oldest."""
        while oldest := {a: a.accesses[0] for a in self.running if a.accesses}:
            ready = self.within(seconds, [call.reference for call in oldest.values()], len(oldest))
            if not ready:
                return
            seconds = 0
            for actor, call in oldest.items():
                if call.reference in ready:
                    self.receive(actor, call)

    def ask_progress(self) -> None:
        """Bring the values of the running evaluations up to date."""
        asked = {a.ask_progress(): a for a in self.actors if a.calls and a.calls[0].pending}
        for reply in self.within(POLL_SECONDS, list(asked), len(asked)):
            actor = asked[reply]
            with contextlib.suppress(Lost):  # the evaluation itself will tell
                if progress := actor.get(reply):
                    actor.note(actor.calls[0], progress)

    def flush(self, check: Check) -> None:
        """Wait for all rows. A failure only warns, since the rows come first."""
        for actor in self.running:
            actor.halt()
            actor.flush()
        # In reverse, so that each actor's oldest call is the one that stays.
        while awaited := {a: c for a in self.actors for c in reversed(a.calls) if c.pending}:
            for actor in self.ready(awaited, check):
                known = self.refusal
                try:
                    self.receive(actor, awaited[actor])
                except Exception as error:
                    warnings.warn(f"{actor} failed: {error}", RuntimeWarning, stacklevel=3)
                if self.refusal is not known:
                    warnings.warn(str(self.refusal), RuntimeWarning, stacklevel=3)

    def close(self) -> list[Exception]:
        """End the actors, in bounded time. Returns the errors of their envs' close()."""
        if os.getpid() != self.owner:
            return []
        self.closed, self.refusal = True, UsageError("the collector is closed")
        return self._end()

    @property
    def running(self) -> list[HandleT]:
        return [actor for actor in self.actors if actor.started]

    def _lose(self, actor: HandleT, lost: Lost) -> None:
        with contextlib.suppress(Exception):  # what it sent before its end is still good
            for calls in (actor.calls, actor.accesses):
                for call in [call for call in calls if call.pending]:
                    if not self.within(0, [call.reference], 1):
                        break
                    with contextlib.suppress(Lost):
                        actor.resolve(call)
                    if call.pending:
                        break
        actor.abandon()
        message, most = f"{actor} was lost: {lost.how}", self.settings.max_restarts
        if most is None:
            self._give_up(actor, message, lost.exitcode)
        elif self.restarts >= most:
            self._give_up(actor, f"Giving up after max_restarts={most}: {message}", lost.exitcode)
        else:
            self.restarts += 1
            if names := ", ".join(actor.unkept):
                message += f"\nIts new envs lack what {names} changed. Pass keep=True to them."
            actor.unkept.clear()
            warnings.warn(f"restarting an actor: {message}", RestartWarning, stacklevel=1)

    def _close_pools(self, patience: float, check: Check) -> list[Exception]:
        """And take in the rows that the actors hold, for a later `flush`.

        Every `patience` seconds, one of the actors that are not done must answer.
        """
        closing = {}
        for actor in self.running:
            actor.halt()
            closing[actor.send("close")] = actor
            actor.flush()
        calls = [(a, call) for a in self.running for call in a.calls if call.pending]
        owners = closing | {call.reference: actor for actor, call in calls}
        awaited = list(owners)
        began = time.monotonic()
        while len(ready := self._all_within(patience, awaited, check)) < len(awaited):
            pings = {a.send("ping"): a for a in {owners[r] for r in awaited if r not in ready}}
            limits = [0.0]
            for ping in self._all_within(_PING_SECONDS, list(pings), check):
                with contextlib.suppress(Lost):  # the timeout is for each env that is closing
                    envs = len(pings[ping].env_ids) * pings[ping].get(ping)
                    limits.append(self.settings.close_timeout * (1 + envs))
            if time.monotonic() - began > max(limits):
                ready = self.within(POLL_SECONDS, awaited, len(awaited))
                break
            self._answered_at = time.monotonic()
        for actor, call in calls:
            if call.reference in ready:
                with contextlib.suppress(Exception):  # nobody has asked for these rows yet
                    actor.resolve(call)
        for actor in self.actors:
            actor.calls = deque(call for call in actor.calls if not call.pending)
        for actor in (closing[reply] for reply in closing if reply not in ready):
            warnings.warn(f"{actor} did not close its envs in time", StallWarning, stacklevel=1)
        errors = []
        for reply in filter(ready.__contains__, closing):
            try:
                closing[reply].get(reply)
            except Lost:
                pass
            except Exception as error:
                errors.append(error)
        return errors

    def _all_within(self, seconds: float, references: list[Any], check: Check) -> set[Any]:
        deadline = time.monotonic() + seconds
        while True:
            check()
            ready = self.within(POLL_SECONDS, references, len(references))
            if len(ready) == len(references) or time.monotonic() > deadline:
                return ready

    def _build(self, actors: list[HandleT], check: Check) -> None:
        size = len(self.actors[0].env_ids)
        calls = {a: a.start(self._spec, self.seed, a.index * size) for a in actors}
        while calls and self.refusal is None:
            for actor in self.ready(calls, check):
                call = calls.pop(actor)
                self.receive(actor, call)
                if not call.pending:
                    ids = [i for worker in actor.stats["workers"] for i in worker["env_ids"]]
                    if size and len(ids) != size:  # its ids would run into the next actor's
                        raise UsageError(f"expected {size} envs in {actor}, found {len(ids)}")
                    actor.resume(call, ids)

    def _give_up(self, actor: HandleT, message: str, exitcode: int | None = None) -> None:
        error = WorkerDied(message, actor.env_ids, "step" if actor.env_ids else "build")
        error.exitcode = exitcode
        self.refusal = self.refusal or error
