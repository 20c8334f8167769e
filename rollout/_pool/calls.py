"""Functions sent to envs, until their results have come back."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout._codec.pickling import Packed
from rollout._codec.values import load
from rollout._pool.worker_handle import WorkerHandle, combined
from rollout._protocol.messages import Answer, Call, Failed
from rollout._scheduler.state import EnvState
from rollout.errors import EnvError, WorkerFailure


class Effect(NamedTuple):
    """What a call may change in its envs, and whether envs that come later get it too."""

    name: str  # for a warning, and to tell which `set_attr` overwrites which
    kept: bool
    overwrites: bool = False
    for_new_envs: bool = False


_REPLAY = Effect("", kept=False)  # of a kept call, in an env that came later
_MOST_NAMES = 20


class CallState:
    """What has come back for one call."""

    def __init__(self, effect: Effect | None) -> None:
        self.effect = effect  # None if it only reads
        self.awaited = 0  # requests
        self.results: dict[EnvState, bytes] = {}
        self.errors: list[WorkerFailure] = []
        self.reported = False
        # A weak reference. A __del__ of the `Pending` would swallow a Ctrl-C that comes during it.
        self.pending: Callable[[], object] = lambda: None


class Request(NamedTuple):
    """One worker's share of a call."""

    worker: WorkerHandle
    call: CallState
    jobs: list[tuple[EnvState, Packed]]


class Pending:
    """The results of `apply(..., wait=False)`. If it is dropped, a later call raises its errors."""

    def __init__(self, call: CallState, envs: list[EnvState], wait: Callable[..., bool]) -> None:
        self._call = call
        self._envs = envs
        self._wait = wait
        call.pending = weakref.ref(self)

    def result(self, timeout: float | None = None) -> list[Any]:
        """What `apply` returns or raises. After a `TimeoutError`, it can be asked again."""
        call = self._call
        if call.awaited and not self._wait(lambda: call.awaited, timeout):
            raise TimeoutError(f"the envs have not answered within {timeout} s")
        if call.errors:
            call.reported = True
            raise combined(call.errors)
        return [self._decode(env) for env in self._envs]

    def _decode(self, env: EnvState) -> Any:
        try:
            return load(self._call.results[env])
        except Exception as error:
            message = f"the result from env {env.env_id} cannot be unpickled: {error}"
            raise EnvError(message, env.env_ids, "call") from error


class Calls:
    def __init__(self, worker_of: Callable[[EnvState], WorkerHandle]) -> None:
        self._worker_of = worker_of
        self._numbers = itertools.count()
        self._open: dict[int, Request] = {}  # oldest first
        self._failed: list[CallState] = []
        # In order, by env. Those under None are for envs that join the pool.
        self._kept: dict[EnvState | None, list[tuple[Effect, Packed]]] = defaultdict(list)

    def send(self, jobs: list[tuple[EnvState, Packed]], effect: Effect | None) -> CallState:
        call = CallState(effect)
        self._request(call, jobs)
        return call

    def replay(self, env: EnvState) -> None:
        """Run the env's kept calls again, in its new worker."""
        for _, job in self.kept(env):
            self.send([(env, job)], _REPLAY)

    def replay_for_new(self, env: EnvState) -> None:
        """Give a new env the kept calls that all envs have had."""
        if None in self._kept:
            self._kept[env] = self._kept[None].copy()
            self.replay(env)

    def kept(self, env: EnvState | None) -> list[tuple[Effect, Packed]]:
        return self._kept.get(env, [])

    def forget(self, envs: list[EnvState]) -> None:
        for env in envs:
            self._kept.pop(env, None)

    def may_yet_keep(self) -> bool:
        effects = [request.call.effect for request in self._open.values()]
        return any(effect and effect.for_new_envs for effect in effects)

    def receive(self, worker: WorkerHandle, answer: Answer) -> None:
        _, call, jobs = self._open.pop(answer.number)
        call.awaited -= 1
        effect = call.effect
        for (env, job), result in zip(jobs, answer.results, strict=True):
            if isinstance(result, Failed):
                self._fail(call, worker.env_error(result))
                continue
            call.results[env] = result
            if effect and effect.kept:
                self.keep(env, effect, job)
                if env.link not in (worker.link, None):  # the env has moved on meanwhile
                    self.send([(env, job)], _REPLAY)
            elif effect and effect is not _REPLAY and len(worker.unkept) < _MOST_NAMES:
                worker.unkept[effect.name] = None
        if effect and effect.for_new_envs and not (call.awaited or call.errors):
            self.keep(None, effect, jobs[0][1])

    def awaits(self, worker: WorkerHandle) -> bool:
        return any(request.worker is worker for request in self._open.values())

    def lose(self, worker: WorkerHandle) -> None:
        """The worker has ended. What it had not begun goes to the worker that replaces it."""
        begun = worker.doing()[0] == "call"
        for number in [n for n, request in self._open.items() if request.worker is worker]:
            _, call, jobs = self._open.pop(number)
            call.awaited -= 1
            if call.effect is _REPLAY:  # a successor gets all the kept calls anyway
                pass
            elif worker.replace and not begun and not worker.link.corrupted:
                self._request(call, jobs)
            else:
                self._fail(call, worker.cause_of_end())
                call.reported = True  # the worker's end is reported by itself
            begun = False

    def raise_unreported(self) -> None:
        for call in list(self._failed):
            if not call.awaited and (call.reported or call.pending() is None):
                self._failed.remove(call)
                if not call.reported:
                    raise combined(call.errors, "An earlier call, not waited for, failed: ")

    def keep(self, env: EnvState | None, effect: Effect, job: Packed) -> None:
        """A `set_attr` replaces its last one, unless a call in between may have read that."""
        kept = self._kept[env]
        for at in reversed(range(len(kept)) if effect.overwrites else ()):
            if kept[at][0].name == effect.name or not kept[at][0].overwrites:
                if kept[at][0].overwrites:
                    del kept[at]
                break
        kept.append((effect, job))

    def _request(self, call: CallState, jobs: list[tuple[EnvState, Packed]]) -> None:
        shares = defaultdict(list)
        for env, job in jobs:
            shares[self._worker_of(env)].append((env, job))
        for worker, share in shares.items():
            number = next(self._numbers)
            worker.tell(Call(number, [(env.index, job) for env, job in share]))
            self._open[number] = Request(worker, call, share)
            call.awaited += 1

    def _fail(self, call: CallState, error: WorkerFailure) -> None:
        if not call.errors:
            self._failed.append(call)
        call.errors.append(error)
