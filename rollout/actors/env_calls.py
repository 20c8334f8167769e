"""Shares out `apply`, `call`, `set_attr` and the like among the actors that have the envs."""

import math
import os
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from rollout._os.interrupts import Deferral
from rollout._pool import arguments
from rollout._pool.calls import Pending
from rollout._pool.worker_handle import combined
from rollout.actors.access import Access
from rollout.actors.actor_handle import AccessCall
from rollout.actors.supervisor import POLL_SECONDS, Check, Supervisor
from rollout.errors import UsageError, WorkerFailure

Exclusive = Callable[[], AbstractContextManager[Check]]


class _Pending(Pending):
    def __init__(self, result: Callable[[float | None], list[Any]]) -> None:
        self._result = result

    def result(self, timeout: float | None = None) -> list[Any]:
        return self._result(arguments.seconds("timeout", timeout))


class EnvCalls:
    def __init__(self, supervisor: Supervisor[Any]) -> None:
        self._supervisor = supervisor
        self._unreported: dict[tuple[AccessCall, ...], weakref.ref[Pending]] = {}

    def send(self, access: Access, exclusive: Exclusive) -> Pending:
        self.raise_unreported()
        actor_of = {i: actor for actor in self._supervisor.actors for i in actor.env_ids}
        shares: dict[Any, Access] = {}
        for env_id, job in access.jobs:
            if env_id not in actor_of:
                raise UsageError(f"there is no env {env_id}; see collector.env_ids")
            shares.setdefault(actor_of[env_id], access._replace(jobs=[])).jobs.append((env_id, job))
        calls = {actor: actor.access(share) for actor, share in shares.items()}
        order = [calls[actor_of[env_id]] for env_id in access.env_ids]
        pending = _Pending(partial(self._result, tuple(calls.values()), order, exclusive))
        self._unreported[tuple(calls.values())] = weakref.ref(pending)
        return pending

    def raise_unreported(self) -> None:
        """The errors of a call whose `Pending` has been dropped."""
        if self._unreported:
            self._supervisor.receive_accesses(0)
        for calls, pending in list(self._unreported.items()):
            if pending() is None and not any(call.pending for call in calls):
                del self._unreported[calls]
                _raise_errors(calls, "An earlier call, not waited for, failed: ")

    def finish(self) -> None:
        """Before closing: give the calls that nobody has waited for the time to run."""
        supervisor = self._supervisor
        deadline = time.monotonic() + supervisor.settings.close_timeout
        while os.getpid() == supervisor.owner and supervisor.refusal is None:
            waiting = [call for actor in supervisor.running for call in actor.accesses]
            if time.monotonic() > deadline or not any(call.access for call in waiting):
                return
            with Deferral():
                supervisor.receive_accesses(POLL_SECONDS)

    def _result(
        self,
        calls: tuple[AccessCall, ...],
        order: list[AccessCall],
        exclusive: Exclusive,
        timeout: float | None,
    ) -> list[Any]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with exclusive() as check:
            late = False
            while any(call.pending for call in calls):
                check()
                self._supervisor.start(check)
                if late:
                    raise TimeoutError(f"the envs have not answered within {timeout} s")
                left = deadline - time.monotonic()
                self._supervisor.receive_accesses(min(max(left, 0), POLL_SECONDS))
                late = time.monotonic() >= deadline
            self._unreported.pop(calls, None)
            _raise_errors(calls)
            results = {call: iter(self._supervisor.owned(call.value)) for call in calls}
            return [next(results[call]) for call in order]


def _raise_errors(calls: tuple[AccessCall, ...], preface: str = "") -> None:
    errors: list[Any] = [call.error for call in calls if call.error is not None]
    if errors and all(isinstance(error, WorkerFailure) for error in errors):
        raise combined(errors, preface)
    if errors:
        raise errors[0]
