"""Functions for envs, on their way through an actor, and those kept for its replacement."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from rollout._codec.pickling import Packed
from rollout._pool import arguments
from rollout._pool.calls import Effect, Pending
from rollout._pool.pool import Pool


class Access(NamedTuple):
    """An `apply`, `call`, `set_attr` or the like, or one actor's share of it."""

    jobs: list[tuple[int, Packed]]  # env ids, each with its function
    effect: Effect | None
    on_driver: bool

    @classmethod
    def of(cls, f: Any, env_ids: list[int], effect: Effect | None, on_driver: bool) -> "Access":
        """From a function, or a list with one per env."""
        jobs = arguments.each_once(arguments.one_each("functions", f, len(env_ids)), _packed)
        return cls(list(zip(env_ids, jobs, strict=True)), effect, on_driver)

    @property
    def env_ids(self) -> list[int]:
        return [env_id for env_id, _ in self.jobs]

    def send(self, pool: Pool) -> Pending:
        functions = {job: job.unpack() for job in {job for _, job in self.jobs}}
        by_env = [functions[job] for _, job in self.jobs]
        return pool._call(by_env, self.env_ids, self.effect, self.on_driver)

    def without(self, env_ids: list[int]) -> "Access":
        dropped = set(env_ids)
        return self._replace(jobs=[job for job in self.jobs if job[0] not in dropped])


def _packed(function: Any) -> Packed:
    if not callable(function):
        raise TypeError(f"expected a function of an env, found {function!r}")
    return arguments.packed(function, "the function")


def keep(kept: list[Access], access: Access) -> None:
    """A `set_attr` replaces earlier ones, unless a call in between may have read those."""
    assert access.effect is not None
    for at in reversed(range(len(kept)) if access.effect.overwrites else ()):
        earlier = kept[at].effect
        if earlier is None or not earlier.overwrites:
            break
        if earlier.name == access.effect.name:
            kept[at] = kept[at].without(access.env_ids)
    kept[:] = [each for each in (*kept, access) if each.jobs]


class RunningAccess:
    """In the actor: an access that goes on while the collector does."""

    def __init__(self, access: Access | None, pool: Pool, reply: Callable[[Any], Any]) -> None:
        self.outcome: Future[Any] = Future()
        self._access, self._pool, self._reply = access, pool, reply
        self._pending: Pending | None = None

    def advance(self, seconds: float) -> None:
        if self.outcome.done():
            return
        try:
            if self._access and not self._pending:
                self._pending = self._access.send(self._pool)
            self.outcome.set_result(self._reply(self._pending and self._pending.result(seconds)))
        except Exception as error:
            if not (self._pending and type(error) is TimeoutError):
                self.outcome.set_exception(error)
