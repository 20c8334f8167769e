"""Looks after the actors: starts them, waits for their replies, and deals with their loss."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable
from concurrent import futures
from typing import Any

import ray

from rollout.errors import RestartWarning, StallWarning, UsageError, WorkerDied
from rollout.ray.abandonable import AbandonableCall
from rollout.ray.actor_handle import ActorHandle, Call, Lost
from rollout.ray.connection import Connection
from rollout.ray.resources import shortage
from rollout.ray.spec import PackedSpec, RunSeed

_POLL_SECONDS = 0.1  # so that Ctrl-C is not held for long
_STALL_SECONDS = 30.0
_CLOSE_SECONDS = 10.0  # for the actors to close their envs and send their last rows
_PING_SECONDS = 1.0
_LEAVE_SECONDS = 10.0  # more, for Ray to end them and itself

Check = Callable[[], object]  # called while waiting, and raises to stop it


class Supervisor:
    def __init__(
        self,
        packed_spec: PackedSpec,
        seed: RunSeed,
        address: str | None,
        max_restarts: int | None,  # None when losses are raised
        placement_timeout: float | None,
        close_timeout: float | None,
    ) -> None:
        self.actors: list[ActorHandle] = []
        self.restarts = 0
        self.refusal: Exception | None = None
        self.closed = False
        self._packed_spec = packed_spec
        self._seed = seed
        self._max_restarts = max_restarts
        self._placement_timeout = placement_timeout
        self._close_timeout = math.inf if close_timeout is None else close_timeout
        self._answered_at = 0.0  # when actors that are closing last showed that they are there
        self._connection = Connection(address)
        self._ending = AbandonableCall(self._end)

    def create(self, actors: int, cpus: int, options: dict[str, Any]) -> None:
        runtime = dict(options.get("runtime_env") or {})
        # Ray's default is the actor's CPU count, which the policy and every worker would get.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        runtime["env_vars"] = threads | runtime.get("env_vars", {})
        self._options = {
            # A Ray of our own has no placing to do, and must not refuse what a Pool would run.
            "num_cpus": 0 if self._connection.is_local else cpus,
            **options,
            "runtime_env": runtime,
            "max_restarts": 0 if self._max_restarts is None else -1,  # we count them in all
            "max_task_retries": 0,
        }
        self.actors += (ActorHandle(index, self._options) for index in range(actors))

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

    def ready(self, calls: dict[ActorHandle, Call], check: Check) -> list[ActorHandle]:
        """An actor whose call is back, or after a short while none."""
        check()
        ready, _ = ray.wait([call.reference for call in calls.values()], timeout=_POLL_SECONDS)
        return [actor for actor, call in calls.items() if call.reference in ready]

    def receive(self, actor: ActorHandle, call: Call) -> None:
        """Take in a call that is ready. A loss is acted on at the next `start`."""
        try:
            actor.resolve(call)
        except Lost as lost:
            actor.abandon()
            message = f"{actor} was lost: {lost}"
            if self._max_restarts is None:
                self._give_up(actor, message)
            elif self.restarts >= self._max_restarts:
                self._give_up(actor, f"Giving up after max_restarts={self.restarts}: {message}")
            else:
                self.restarts += 1
                warnings.warn(f"restarting an actor: {message}", RestartWarning, stacklevel=1)

    def ask_progress(self) -> None:
        """Bring the values of the running evaluations up to date."""
        asked = {a.ask_progress(): a for a in self.actors if a.calls and a.calls[0].pending}
        for reply in _within(_POLL_SECONDS, list(asked)):
            actor = asked[reply]
            with contextlib.suppress(Lost):  # the evaluation itself will tell
                if progress := actor.get(reply):
                    actor.note(actor.calls[0], progress)

    def flush(self, check: Check) -> None:
        """Wait for all rows. A failure only warns, since the rows come first."""
        for actor in self._running:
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
        self.closed, self.refusal = True, UsageError("the collector is closed")
        patience, self._answered_at = _CLOSE_SECONDS + _LEAVE_SECONDS, time.monotonic()
        while (left := self._answered_at + patience - time.monotonic()) > 0:
            with contextlib.suppress(futures.TimeoutError):
                return self._ending.run(left)
        self._connection.abandon()
        message = "Ray does not answer, so the collector's actors may live on"
        warnings.warn(message, StallWarning, stacklevel=1)
        return []

    def _end(self) -> list[Exception]:
        try:
            return self._close_pools() if ray.is_initialized() else []
        finally:
            for actor in self.actors if ray.is_initialized() else ():
                ray.kill(actor.handle)
            self._connection.close()

    @property
    def _running(self) -> list[ActorHandle]:
        return [actor for actor in self.actors if actor.started]

    def _close_pools(self) -> list[Exception]:
        """And take in the rows that the actors hold, for a later `flush`."""
        closing = {}
        for actor in self._running:
            actor.halt()
            closing[actor.handle.close.remote()] = actor
            actor.flush()
        calls = [(a, call) for a in self._running for call in a.calls if call.pending]
        awaited = [*closing, *(call.reference for _, call in calls)]
        deadline = time.monotonic() + self._close_timeout
        while len(ready := _within(_CLOSE_SECONDS, awaited)) < len(awaited):
            slow = [closing[reply].handle.ping.remote() for reply in closing if reply not in ready]
            if time.monotonic() > deadline or not (slow and _within(_PING_SECONDS, slow)):
                break
            self._answered_at = time.monotonic()  # so it is their envs that take the time
        for actor, call in calls:
            if call.reference in ready:
                with contextlib.suppress(Exception):  # nobody has asked for these rows yet
                    actor.resolve(call)
        errors = []
        for reply in filter(ready.__contains__, closing):
            try:
                closing[reply].get(reply)
            except Lost:
                pass
            except Exception as error:
                errors.append(error)
        return errors

    def _place(self, actors: list[ActorHandle], check: Check) -> None:
        pings = {actor: Call(actor.handle.ping.remote()) for actor in actors}
        began, warned = time.monotonic(), False
        while True:
            for actor in self.ready(pings, check):
                try:
                    actor.get(pings.pop(actor).reference)
                except Lost as lost:  # and Ray will not restart it
                    return self._give_up(actor, f"{actor} could not be started: {lost}")
            if not pings:
                return
            waited, actor = time.monotonic() - began, next(iter(pings))
            if self._placement_timeout is not None and waited > self._placement_timeout:
                return self._give_up(actor, self._no_room(actor, waited))
            if waited > _STALL_SECONDS and not warned:
                warned = True
                warnings.warn(self._no_room(actor, waited), StallWarning, stacklevel=1)

    def _no_room(self, actor: ActorHandle, waited: float) -> str:
        return f"Ray has found no room for {actor} in {waited:.0f} s: {shortage(self._options)}"

    def _build(self, actors: list[ActorHandle], check: Check) -> None:
        size = len(self.actors[0].env_ids)
        calls = {a: a.start(self._packed_spec, self._seed, a.index * size) for a in actors}
        while calls and self.refusal is None:
            for actor in self.ready(calls, check):
                call = calls.pop(actor)
                self.receive(actor, call)
                if not call.pending:
                    ids = [i for worker in actor.stats["workers"] for i in worker["env_ids"]]
                    if size and len(ids) != size:  # its ids would run into the next actor's
                        raise UsageError(f"expected {size} envs in {actor}, found {len(ids)}")
                    actor.env_ids, actor.started = ids, True

    def _give_up(self, actor: ActorHandle, message: str) -> None:
        phase = "step" if actor.env_ids else "build"
        self.refusal = self.refusal or WorkerDied(message, actor.env_ids, phase)


def _within(seconds: float, references: list[Any]) -> set[Any]:
    """Those that are ready in time."""
    if not references:
        return set()
    return set(ray.wait(references, num_returns=len(references), timeout=seconds)[0])
