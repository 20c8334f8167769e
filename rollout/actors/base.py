"""`Collector`'s calls, shared out among actors."""

import copy
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from rollout._codec.portable import Portable
from rollout._collect.act import identical
from rollout._data.batch import InfoKeys
from rollout._data.transitions import concat
from rollout._os.interrupts import Deferral
from rollout._pool.annotations import EpisodesT, PoolOptions, RolloutT
from rollout._pool.arguments import EnvIds, count, id_list, packed, policies
from rollout._pool.calls import Effect, Pending
from rollout._pool.env_access import EnvAccess
from rollout._protocol.seeds import Seed, Seeds
from rollout.actors import merge, resuming
from rollout.actors.access import Access
from rollout.actors.actor import Version
from rollout.actors.actor_handle import ActorHandle
from rollout.actors.env_calls import EnvCalls
from rollout.actors.spec import RunSeed
from rollout.actors.supervisor import Check, Supervisor
from rollout.errors import UsageError

_WATCH_SECONDS = 0.5

Self = TypeVar("Self")


class ActorOptions(PoolOptions, total=False):
    """The keywords that the collectors of `rollout.actors` and `rollout.ray` have in common."""

    num_envs: int | None
    seed: RunSeed | None
    lag: int
    info_keys: InfoKeys
    record: Iterable[str] | None
    state_every: int | None


class ActorCollector(EnvAccess, Generic[RolloutT, EpisodesT]):
    """All but where the actors run, which is up to the supervisor."""

    @contextmanager
    def _starting(self, supervisor: Supervisor[Any], policy: Any) -> Iterator[None]:
        """Around the creation of the actors. Afterwards they have their pools, or have ended."""
        self.heed: Callable[[], object] = lambda: None  # as that of `rollout.Collector`
        self._policy = policy
        self._sent = dict(policy) if isinstance(policy, Mapping) else {None: policy}
        self._version = Version()
        self._request: dict[str, int] = {}  # what the calls under way have asked for
        self._finished: Any = None  # a result that Ctrl-C kept from being returned
        self._earlier_counts = Counter[str]()  # of the run that this one resumes
        self._in_use = threading.RLock()
        self._supervisor = supervisor
        self._actors: list[ActorHandle] = supervisor.actors
        self._env_calls = EnvCalls(supervisor)
        self._finalizer = weakref.finalize(self, supervisor.close)
        try:
            yield
            with self._exclusive() as check:
                supervisor.start(check)
        except BaseException:
            self._finalizer()
            raise

    def collect(self, *, steps: int | None = None, total: int | None = None) -> RolloutT:
        """A `Rollout` of `steps` steps of every env, or of at least `total` rows in equal shares.

        If it is interrupted, it keeps its rows: `flush` returns them, and `collect` goes on.
        """
        if (steps is None) == (total is None):
            raise TypeError("expected either steps or total")
        if total is None:
            request = {"steps": count("steps", steps)}
        else:
            request = {"total": -(-count("total", total) // len(self._actors))}
        if self._finished is None:
            with self._exclusive() as check:
                if request != self._request:
                    self._need_no_calls("an earlier collect() of another size")
                self._request = request
                depth = self._supervisor.settings.lag + 1
                for _ in self._gather(check, "collect", lambda _: request, depth):
                    pass
                self._finished = self._merged([actor.calls[0].value for actor in self._actors])
                for actor in self._actors:
                    actor.calls.popleft()
        finished, self._finished = self._finished, None
        return finished

    def flush(self) -> RolloutT:
        """Stop the actors, and return every row that has not been returned or lost."""
        with self._exclusive() as check:
            self._request = {}  # should this be interrupted, the calls are no longer whole
            if not self._supervisor.closed:
                self._supervisor.flush(check)
            parts = [self._finished] if self._finished is not None else []
            parts += self._values()
            self._finished = self._merged(parts) if parts else self._no_rows()
            for actor in self._actors:
                actor.calls.clear()
        finished, self._finished = self._finished, None
        return finished

    def evaluate(
        self,
        episodes: int,
        seed: Seed = None,
        *,
        watch: Callable[[EpisodesT], object] | None = None,
    ) -> EpisodesT:
        """`Episodes` for that many whole env episodes. Every env is reset before and after.

        `watch` gets the episodes so far about twice a second, and when the call is cut short.
        """
        share, extra = divmod(count("episodes", episodes), self.num_envs)
        Seeds(seed, range(self.num_envs))  # refuses a bad one before any actor starts
        self._need_no_calls("an earlier collect()")

        def arguments(actor: ActorHandle) -> dict[str, Any]:
            ids = actor.env_ids
            listed = isinstance(seed, list | tuple | range | np.ndarray)
            return {
                "episodes": sum(share + (env_id < extra) for env_id in ids),
                "seed": [seed[env_id] for env_id in ids] if listed else seed,  # type: ignore[index]
            }

        def report() -> None:
            if watch is not None:
                self._supervisor.ask_progress()
                if so_far := self._values():
                    watch(merge.episodes(so_far))

        with self._exclusive() as check:
            reported_at = time.monotonic()
            try:
                for _ in self._gather(check, "evaluate", arguments, 1):
                    if time.monotonic() - reported_at > _WATCH_SECONDS:
                        reported_at = time.monotonic()
                        report()
                return merge.episodes(self._values())
            except BaseException:
                report()
                raise
            finally:
                self._drop_calls()

    def state_dict(self, *, envs: bool = False) -> dict[str, Any]:
        """The run's version, seeds, counters and kept calls, as plain data for a checkpoint.

        With `envs`, also the episodes under way. It then raises as `rollout.Collector`'s does,
        and `UsageError` while there are rows to `flush`.

        Without `envs`, it works while the actors collect, and after a failure or `close`. It then
        loads on any number of actors with as many envs in all.
        """
        state = resuming.save(self._supervisor, self.version, self.stats())
        if envs:
            self._need_no_calls("an earlier collect()")
            state["actors"] = self._ask_each("state_dict", lambda _: {"envs": True})
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with that run: its episodes if it has them, or else ones that it has not played.

        The actors get `policy` as it is now, as the saved version. Load its weights first.

        Raises:
            ValueError: It is no such state, or that of another number of envs.
            EnvError: A kept call has failed.
        """
        resuming.check(state, self.num_envs, len(self._actors))
        self._need_no_calls("an earlier collect()")
        supervisor = self._supervisor

        def seeds(actor: ActorHandle) -> dict[str, Any]:
            saved = state["actors"][self._actors.index(actor)] if "actors" in state else None
            own_seed = actor.new_seeds(supervisor.seed)[1]
            return {"seed": supervisor.seed, "own_seed": own_seed, "saved": saved}

        if self._policy is not None:  # the actors build that of a config themselves
            self.policy = self._policy
        with self._exclusive() as check:
            supervisor.start(check)
            for access in resuming.calls_to_make(supervisor, state):
                self._env_calls.send(access, self._exclusive).result()
            resuming.reseed(supervisor, state)
            self._ask_each("resume", seeds)
            number = self._version.number + 1
            self._version = replace(self._version, number=number, label=state["policy_version"])
            self._earlier_counts.subtract({key: self._totals()[key] for key in merge.COUNTERS})
            self._earlier_counts.update(state["counters"])

    # The policy

    @property
    def policy(self) -> Any:
        """The learner's copy. Changes to it reach the actors only when it is assigned again."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._need_open()
        by_role = dict(policies(policy, self._has_roles))
        shipped = packed(policy, "the policy", Portable)
        number = self._version.number + 1
        since = {
            role: self._version.since.get(role, 0)
            if identical(each, self._sent.get(role))
            else number
            for role, each in by_role.items()
        }
        with self._exclusive():
            self._version = Version(
                number, self.version + 1, (number, self._supervisor.put(shipped)), since
            )
            self._policy, self._sent = policy, by_role

    @property
    def version(self) -> int:
        """0 at first, and one more for each new policy or set of weights."""
        return self._version.label

    def set_weights(self, weights: Any) -> int:
        """Have each actor call `policy.set_weights(weights)`. Returns the new version.

        With roles, `weights` is a dict by role, and may leave roles out.
        """
        self._need_open()
        if self._has_roles and not isinstance(weights, Mapping):
            raise TypeError(f"expected a dict of weights by role, found {type(weights).__name__}")
        by_role = weights if self._has_roles else {None: weights}
        for role in by_role:
            policy = self._policy if role is None else self._policy.get(role)
            if not hasattr(policy, "set_weights"):
                whose = "the policy" if role is None else f"the policy of role {role!r}"
                raise TypeError(f"expected {whose} to have a method set_weights, found {policy!r}")
        with self._exclusive():
            number, put = self._version.number + 1, self._supervisor.put
            new = {role: (number, put(each)) for role, each in by_role.items()}
            weights = {**self._version.weights, **new}
            self._version = replace(
                self._version, number=number, label=self.version + 1, weights=weights
            )
        return self.version

    # Looking at the actors

    @property
    def env_ids(self) -> list[int]:
        return [env_id for actor in self._actors for env_id in actor.env_ids]

    @property
    def num_envs(self) -> int:
        return sum(len(actor.env_ids) for actor in self._actors)

    @property
    def observation_space(self) -> Any:
        return merge.spaces([actor.spaces[0] for actor in self._actors])

    @property
    def action_space(self) -> Any:
        return merge.spaces([actor.spaces[1] for actor in self._actors])

    @property
    def state_space(self) -> Any:
        return merge.spaces([actor.spaces[2] for actor in self._actors])

    def stats(self) -> dict[str, Any]:
        """Those of `Pool`, with counts summed and times averaged.

        Those of an actor that is on Ray, or slow to answer, are as of its last reply.
        """
        with suppress(UsageError), self._exclusive():
            if self._supervisor.refusal is None:
                self._supervisor.refresh_stats()
        return self._totals()

    def _totals(self) -> dict[str, Any]:
        stats = merge.stats([actor.stats for actor in self._actors], self._earlier_counts)
        return stats | {"restarts": stats["restarts"] + self._supervisor.restarts}

    def close(self) -> None:
        """Close every env and end the actors, in bounded time. Raises what an env's close() did.

        `flush` still returns the rows that the actors held, also if an env hangs.
        """
        with self._one_thread():
            try:
                self._env_calls.finish()
            finally:
                errors = self._finalizer()
        if errors:
            raise errors[0]

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finalizer()  # an error in closing must not hide the first

    def _call(
        self, f: Any, env_ids: EnvIds, effect: Effect | None = None, on_driver: bool = False
    ) -> Pending:
        with self._exclusive() as check:
            self._supervisor.start(check)
            ids = self.env_ids if env_ids is None else id_list(env_ids)
            return self._env_calls.send(Access.of(f, ids, effect, on_driver), self._exclusive)

    def _ask_each(self, method: str, arguments: Callable[[ActorHandle], Any]) -> list[Any]:
        with self._exclusive() as check:
            try:
                for _ in self._gather(check, method, arguments, 1):
                    pass
                return self._values()
            finally:
                self._drop_calls()

    def _gather(
        self, check: Check, method: str, arguments: Callable[[ActorHandle], Any], depth: int
    ) -> Iterator[None]:
        """Keep `depth` calls under way in each actor, until the oldest of each is back."""
        while True:
            self._supervisor.start(check)
            self._env_calls.raise_unreported()
            for actor in self._actors:
                while len(actor.calls) < depth:
                    actor.submit(self._version, method, arguments(actor))
            oldest = {a: a.calls[0] for a in self._actors if a.calls[0].pending}
            if not oldest:
                return
            self._supervisor.receive_any(oldest, check)
            yield

    @contextmanager
    def _one_thread(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise UsageError("the collector is in use by another thread")
        try:
            yield
        finally:
            self._in_use.release()

    @contextmanager
    def _exclusive(self) -> Iterator[Check]:
        """Ctrl-C takes effect only where the function that this gives is called."""
        if os.getpid() != self._supervisor.owner:
            raise UsageError("the collector belongs to the process that this one forked from")
        with Deferral() as deferral, self._one_thread():

            def check() -> None:
                deferral.check()
                self.heed()

            yield check

    def _drop_calls(self) -> None:
        for actor in self._actors:
            actor.halt()
            actor.calls.clear()

    def _merged(self, parts: list[Any]) -> Any:
        """One part is in order already."""
        return self._supervisor.owned(parts[0]) if len(parts) == 1 else concat(parts)

    def _no_rows(self) -> Any:
        return copy.deepcopy(self._merged([actor.no_rows for actor in self._actors]))

    def _values(self) -> list[Any]:
        return [c.value for a in self._actors for c in a.calls if c.value is not None]

    @property
    def _has_roles(self) -> bool:
        return isinstance(self._actors[0].spaces[0], dict)

    def _need_open(self) -> None:
        if self._supervisor.closed:
            raise UsageError("the collector is closed")

    def _need_no_calls(self, whose: str) -> None:
        if self._supervisor.refusal is not None:
            raise self._supervisor.refusal
        if self._finished is not None or any(actor.calls for actor in self._actors):
            raise UsageError(f"the actors still hold rows of {whose}: flush() them first")
