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
from rollout.ray.connection import Connection
from rollout.ray.errand import Errand
from rollout.ray.recipe import RunSeed, Shipment
from rollout.ray.remote import Call, Lost, Remote
from rollout.ray.resources import shortage

_POLL_SECONDS = 0.1  # so that Ctrl-C is not held for long
_STALL_SECONDS = 30.0
_CLOSE_SECONDS = 10.0  # for the actors to close their envs and send their last rows
_PING_SECONDS = 1.0
_LEAVE_SECONDS = 10.0  # more, for Ray to end them and itself

Check = Callable[[], object]  # called while waiting, and raises to stop it


class Fleet:
    def __init__(
        self,
        shipment: Shipment,
        seed: RunSeed,
        address: str | None,
        max_restarts: int | None,  # None when losses are raised
        placement_timeout: float | None,
        close_timeout: float | None,
    ) -> None:
        self.remotes: list[Remote] = []
        self.restarts = 0
        self.refusal: Exception | None = None
        self.closed = False
        self._shipment = shipment
        self._seed = seed
        self._max_restarts = max_restarts
        self._placement_timeout = placement_timeout
        self._close_timeout = math.inf if close_timeout is None else close_timeout
        self._answered_at = 0.0  # when actors that are closing last showed that they are there
        self._connection = Connection(address)
        self._ending = Errand(self._end)

    def hire(self, actors: int, cpus: int, options: dict[str, Any]) -> None:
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
        self.remotes += (Remote(index, self._options) for index in range(actors))

    def start(self, check: Check) -> None:
        """Give a pool to each actor that has none: all at first, later the replacements."""
        while True:
            if self.refusal is not None:
                raise self.refusal
            idle = [remote for remote in self.remotes if not remote.started]
            if not idle:
                return
            self._place(idle, check)
            if self.refusal is None:
                # Ids follow from the size of the first pool, which shows only once it is built.
                self._build(idle if self.remotes[0].env_ids else self.remotes[:1], check)

    def ready(self, calls: dict[Remote, Call], check: Check) -> list[Remote]:
        """An actor whose call is back, or after a short while none."""
        check()
        ready, _ = ray.wait([call.reference for call in calls.values()], timeout=_POLL_SECONDS)
        return [remote for remote, call in calls.items() if call.reference in ready]

    def receive(self, remote: Remote, call: Call) -> None:
        """Take in a call that is ready. A loss is acted on at the next `start`."""
        try:
            remote.resolve(call)
        except Lost as lost:
            remote.abandon()
            message = f"{remote} was lost: {lost}"
            if self._max_restarts is None:
                self._give_up(remote, message)
            elif self.restarts >= self._max_restarts:
                self._give_up(remote, f"Giving up after max_restarts={self.restarts}: {message}")
            else:
                self.restarts += 1
                warnings.warn(f"restarting an actor: {message}", RestartWarning, stacklevel=1)

    def ask_progress(self) -> None:
        """Bring the values of the running evaluations up to date."""
        asked = {r.ask_progress(): r for r in self.remotes if r.calls and r.calls[0].pending}
        for reply in _within(_POLL_SECONDS, list(asked)):
            remote = asked[reply]
            with contextlib.suppress(Lost):  # the evaluation itself will tell
                if progress := remote.get(reply):
                    remote.note(remote.calls[0], progress)

    def flush(self, check: Check) -> None:
        """Wait for all rows. A failure only warns, since the rows come first."""
        for remote in self._running:
            remote.halt()
            remote.flush()
        # In reverse, so that each actor's oldest call is the one that stays.
        while awaited := {r: c for r in self.remotes for c in reversed(r.calls) if c.pending}:
            for remote in self.ready(awaited, check):
                known = self.refusal
                try:
                    self.receive(remote, awaited[remote])
                except Exception as error:
                    warnings.warn(f"{remote} failed: {error}", RuntimeWarning, stacklevel=3)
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
            for remote in self.remotes if ray.is_initialized() else ():
                ray.kill(remote.handle)
            self._connection.close()

    @property
    def _running(self) -> list[Remote]:
        return [remote for remote in self.remotes if remote.started]

    def _close_pools(self) -> list[Exception]:
        """And take in the rows that the actors hold, for a later `flush`."""
        closing = {}
        for remote in self._running:
            remote.halt()
            closing[remote.handle.close.remote()] = remote
            remote.flush()
        calls = [(r, call) for r in self._running for call in r.calls if call.pending]
        awaited = [*closing, *(call.reference for _, call in calls)]
        deadline = time.monotonic() + self._close_timeout
        while len(ready := _within(_CLOSE_SECONDS, awaited)) < len(awaited):
            slow = [closing[reply].handle.ping.remote() for reply in closing if reply not in ready]
            if time.monotonic() > deadline or not (slow and _within(_PING_SECONDS, slow)):
                break
            self._answered_at = time.monotonic()  # so it is their envs that take the time
        for remote, call in calls:
            if call.reference in ready:
                with contextlib.suppress(Exception):  # nobody has asked for these rows yet
                    remote.resolve(call)
        errors = []
        for reply in filter(ready.__contains__, closing):
            try:
                closing[reply].get(reply)
            except Lost:
                pass
            except Exception as error:
                errors.append(error)
        return errors

    def _place(self, remotes: list[Remote], check: Check) -> None:
        pings = {remote: Call(remote.handle.ping.remote()) for remote in remotes}
        began, warned = time.monotonic(), False
        while True:
            for remote in self.ready(pings, check):
                try:
                    remote.get(pings.pop(remote).reference)
                except Lost as lost:  # and Ray will not restart it
                    return self._give_up(remote, f"{remote} could not be started: {lost}")
            if not pings:
                return
            waited, remote = time.monotonic() - began, next(iter(pings))
            if self._placement_timeout is not None and waited > self._placement_timeout:
                return self._give_up(remote, self._no_room(remote, waited))
            if waited > _STALL_SECONDS and not warned:
                warned = True
                warnings.warn(self._no_room(remote, waited), StallWarning, stacklevel=1)

    def _no_room(self, remote: Remote, waited: float) -> str:
        return f"Ray has found no room for {remote} in {waited:.0f} s: {shortage(self._options)}"

    def _build(self, remotes: list[Remote], check: Check) -> None:
        size = len(self.remotes[0].env_ids)
        calls = {r: r.start(self._shipment, self._seed, r.index * size) for r in remotes}
        while calls and self.refusal is None:
            for remote in self.ready(calls, check):
                call = calls.pop(remote)
                self.receive(remote, call)
                if not call.pending:
                    ids = [i for worker in remote.stats["workers"] for i in worker["env_ids"]]
                    if size and len(ids) != size:  # its ids would run into the next actor's
                        raise UsageError(f"expected {size} envs in {remote}, found {len(ids)}")
                    remote.env_ids, remote.started = ids, True

    def _give_up(self, remote: Remote, message: str) -> None:
        phase = "step" if remote.env_ids else "build"
        self.refusal = self.refusal or WorkerDied(message, remote.env_ids, phase)


def _within(seconds: float, references: list[Any]) -> set[Any]:
    """Those that are ready in time."""
    if not references:
        return set()
    return set(ray.wait(references, num_returns=len(references), timeout=seconds)[0])
