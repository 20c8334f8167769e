"""Looks after the actors: starts them, waits for their replies, and deals with their loss."""

import contextlib
import os
import time
import warnings
from typing import Any

import ray

from rollout.errors import RestartWarning, StallWarning, UsageError, WorkerDied
from rollout.interrupts import Deferral
from rollout.ray.actor import RunSeed, Shipment
from rollout.ray.connection import Connection
from rollout.ray.remote import Call, Lost, Remote

_POLL_SECONDS = 0.1  # so that Ctrl-C is not held for long
_STALL_SECONDS = 30.0
_CLOSE_SECONDS = 10.0


class Fleet:
    def __init__(
        self,
        shipment: Shipment,
        seed: RunSeed,
        address: str | None,
        max_restarts: int | None,  # None when losses are raised
        placement_timeout: float,
    ) -> None:
        self.remotes: list[Remote] = []
        self.restarts = 0
        self.refusal: Exception | None = None
        self.closed = False
        self._shipment = shipment
        self._seed = seed
        self._max_restarts = max_restarts
        self._placement_timeout = placement_timeout
        self._connection = Connection(address)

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

    def start(self, deferral: Deferral) -> None:
        """Give a pool to each actor that has none: all at first, later the replacements."""
        while True:
            if self.refusal is not None:
                raise self.refusal
            idle = [remote for remote in self.remotes if not remote.started]
            if not idle:
                return
            self._place(idle, deferral)
            if self.refusal is None:
                # Ids follow from the size of the first pool, which shows only once it is built.
                self._build(idle if self.remotes[0].env_ids else self.remotes[:1], deferral)

    def ready(self, calls: dict[Remote, Call], deferral: Deferral) -> list[Remote]:
        """An actor whose call is back, or after a short while none."""
        deferral.check()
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
        running = [r for r in self.remotes if r.calls and r.calls[0].pending]
        for remote, reply in _within(_POLL_SECONDS, {r.ask_progress(): r for r in running}):
            with contextlib.suppress(Lost):  # the evaluation itself will tell
                if progress := remote.get(reply):
                    remote.note(remote.calls[0], progress)

    def close(self) -> list[Exception]:
        """End the actors, in bounded time. Returns the errors of their envs' close()."""
        self.closed, self.refusal = True, UsageError("the collector is closed")
        for remote in self.remotes:
            remote.drop_unanswered()
        try:
            return self._close_pools() if ray.is_initialized() else []
        finally:
            for remote in self.remotes if ray.is_initialized() else ():
                ray.kill(remote.handle)
            self._connection.close()

    def _close_pools(self) -> list[Exception]:
        closing = {}
        for remote in self.remotes:
            if remote.started:
                remote.halt()
                closing[remote.handle.close.remote()] = remote
        errors = []
        for remote, reply in _within(_CLOSE_SECONDS, closing):
            try:
                remote.get(reply)
            except Lost:
                pass
            except Exception as error:
                errors.append(error)
        return errors

    def _place(self, remotes: list[Remote], deferral: Deferral) -> None:
        pings = {remote: Call(remote.handle.ping.remote()) for remote in remotes}
        began, warned = time.monotonic(), False
        while True:
            for remote in self.ready(pings, deferral):
                try:
                    remote.get(pings.pop(remote).reference)
                except Lost as lost:  # and Ray will not restart it
                    return self._give_up(remote, f"{remote} could not be started: {lost}")
            if not pings:
                return
            waited, remote = time.monotonic() - began, next(iter(pings))
            if waited > self._placement_timeout:
                return self._give_up(remote, self._no_room(remote, waited))
            if waited > _STALL_SECONDS and not warned:
                warned = True
                warnings.warn(self._no_room(remote, waited), StallWarning, stacklevel=1)

    def _no_room(self, remote: Remote, waited: float) -> str:
        return (
            f"Ray has found no room for {remote} in {waited:.0f} s: it needs "
            f"{self._options['num_cpus']} CPUs on one node, and the cluster has "
            f"{ray.available_resources().get('CPU', 0):g} free in all"
        )

    def _build(self, remotes: list[Remote], deferral: Deferral) -> None:
        size = len(self.remotes[0].env_ids)
        calls = {r: r.start(self._shipment, self._seed, r.index * size) for r in remotes}
        while calls and self.refusal is None:
            for remote in self.ready(calls, deferral):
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


def _within(seconds: float, asked: dict[Any, Remote]) -> list[tuple[Remote, Any]]:
    """The actors that answer in time, with the references to their answers."""
    ready = ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0] if asked else []
    return [(asked[reference], reference) for reference in ready]
