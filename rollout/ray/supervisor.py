"""Has Ray place and end the actors, and carry their values."""

import contextlib
import copy
import os
import time
import warnings
from concurrent import futures
from typing import Any

import ray

from rollout.actors.actor_handle import Call, Lost
from rollout.actors.supervisor import Check, Settings, Supervisor
from rollout.errors import StallWarning
from rollout.ray.abandonable import AbandonableCall
from rollout.ray.actor import PackedSpec, RayHandle
from rollout.ray.connection import Connection
from rollout.ray.resources import shortage

_STALL_SECONDS = 30.0
_CLOSE_SECONDS = 10.0  # for the actors to close their envs and send their last rows
_LEAVE_SECONDS = 10.0  # more, for Ray to end them and itself


class RaySupervisor(Supervisor[RayHandle]):
    def __init__(
        self,
        settings: Settings,
        spec: PackedSpec,
        address: str | None,
        placement_timeout: float | None,
    ) -> None:
        super().__init__(settings)
        self._spec = spec
        self._placement_timeout = placement_timeout
        self._connection = Connection(address)
        self._ending = AbandonableCall(self._end_actors)

    def create(self, cpus: int, options: dict[str, Any]) -> None:
        runtime = dict(options.get("runtime_env") or {})
        # Ray's default is the actor's CPU count, which the policy and every worker would get.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        runtime["env_vars"] = threads | runtime.get("env_vars", {})
        self._options = {
            # A Ray of our own has no placing to do, and must not refuse what a Pool would run.
            "num_cpus": 0 if self._connection.is_local else cpus,
            **options,
            "runtime_env": runtime,
            "max_restarts": 0 if self.settings.max_restarts is None else -1,  # we count them
            "max_task_retries": 0,
        }
        self.actors += (RayHandle(index, self._options) for index in range(self.settings.actors))

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def within(self, seconds: float, references: list[Any], enough: int) -> set[Any]:
        if not references:
            return set()
        return set(ray.wait(references, num_returns=enough, timeout=seconds)[0])

    def owned(self, value: Any) -> Any:
        """Arrays from Ray are read-only views of its store."""
        return copy.deepcopy(value)

    def _place(self, actors: list[RayHandle], check: Check) -> None:
        pings = {actor: Call(actor.send("ping")) for actor in actors}
        began, warned = time.monotonic(), False
        while True:
            for actor in self.ready(pings, check):
                try:
                    actor.get(pings.pop(actor).reference)
                except Lost as lost:  # and Ray will not restart it
                    return self._give_up(actor, f"{actor} could not be started: {lost.how}")
            if not pings:
                return
            waited, actor = time.monotonic() - began, next(iter(pings))
            if self._placement_timeout is not None and waited > self._placement_timeout:
                return self._give_up(actor, self._no_room(actor, waited))
            if waited > _STALL_SECONDS and not warned:
                warned = True
                warnings.warn(self._no_room(actor, waited), StallWarning, stacklevel=1)

    def _no_room(self, actor: RayHandle, waited: float) -> str:
        return f"Ray has found no room for {actor} in {waited:.0f} s: {shortage(self._options)}"

    def _end(self) -> list[Exception]:
        patience, self._answered_at = _CLOSE_SECONDS + _LEAVE_SECONDS, time.monotonic()
        while (left := self._answered_at + patience - time.monotonic()) > 0:
            with contextlib.suppress(futures.TimeoutError):
                return self._ending.run(left)
        self._connection.abandon()
        message = "Ray does not answer, so the collector's actors may live on"
        warnings.warn(message, StallWarning, stacklevel=1)
        return []

    def _end_actors(self) -> list[Exception]:
        try:
            return self._close_pools(_CLOSE_SECONDS, lambda: None) if ray.is_initialized() else []
        finally:
            for actor in self.actors if ray.is_initialized() else ():
                ray.kill(actor.handle)
            self._connection.close()
