"""`Collector`'s calls, shared out among actors."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import numpy as np
import ray

from rollout._codec.portable import Portable
from rollout._collect.policy_runner import Policy, identical
from rollout._data.batch import InfoKeys
from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout
from rollout._os.interrupts import Deferral
from rollout._pool.annotations import EpisodesT, PoolOptions, RoleOf, RolloutT
from rollout._pool.arguments import Factory, count, packed, policies, restart_limit, seconds
from rollout._pool.settings import CLOSE_TIMEOUT, DefaultWorkers
from rollout._protocol.seeds import Seed, Seeds
from rollout.errors import UsageError
from rollout.ray import merge
from rollout.ray.actor import Version
from rollout.ray.actor_handle import ActorHandle
from rollout.ray.spec import ActorSpec, PackedSpec, RunSeed
from rollout.ray.supervisor import Check, Supervisor

if TYPE_CHECKING:
    from typing_extensions import Required, Unpack

    class _Options(PoolOptions, total=False):
        actors: Required[int]
        num_envs: int | None
        cpus_per_actor: int
        address: str | None
        seed: RunSeed | None
        lag: int
        placement_timeout: float | None
        actor_options: Mapping[str, Any] | None
        info_keys: InfoKeys
        record: Iterable[str] | None


_WATCH_SECONDS = 0.5


class Collector(Generic[RolloutT, EpisodesT]):
    """Each actor has a `Pool`, a `rollout.Collector` and a copy of the policy.

    Args:
        env: As for `Pool`. An `ActorSpec` builds all three in the actor instead, as a config does.
        policy: As for `rollout.Collector`. It is pickled.
        actors: How many to start.
        cpus_per_actor: What each reserves, and by default its number of workers.
        address: Of a cluster. By default the Ray that is initialised, or else the one that
            `RAY_ADDRESS` names, or else a new local one.
        seed: The seeds of envs, and of the generators of each actor's policy, derive from it.
        lag: How many calls of `collect` the actors work ahead. With 0, they wait between calls.
        on_failure: With "restart", a lost actor is replaced, as is a worker inside an actor.
        max_restarts: For the actors in all, and for the workers of each.
        placement_timeout: Seconds to wait for Ray to find room for an actor, or None.
        actor_options: More of Ray's options for each actor, such as `num_gpus`.
        info_keys, record: As for `rollout.Collector`.
        pool: `Pool`'s other keywords, which describe one actor.

    Raises:
        WorkerDied: An actor found no room or, here or in a later call, is lost and not replaced.
            What an actor's pool or collector raises is raised as it is.
    """

    @overload
    def __init__(
        self: "Collector[Rollout, Episodes]",
        env: Factory | Sequence[Factory],
        policy: Policy,
        *,
        roles: None = None,
        **options: "Unpack[_Options]",
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[dict[str, Rollout], dict[str, Episodes]]",
        env: Factory | Sequence[Factory],
        policy: Mapping[str, Policy],
        *,
        roles: RoleOf,
        **options: "Unpack[_Options]",
    ) -> None: ...
    @overload
    def __init__(self, env: ActorSpec, policy: None, *, actors: int, **options: Any) -> None: ...
    def __init__(
        self,
        env: Factory | Sequence[Factory] | ActorSpec,
        policy: Any,
        *,
        actors: int,
        cpus_per_actor: int = 1,
        address: str | None = None,
        seed: RunSeed | None = None,
        lag: int = 0,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 10,
        placement_timeout: float | None = 600.0,
        actor_options: Mapping[str, Any] | None = None,
        info_keys: InfoKeys = (),
        record: Iterable[str] | None = None,
        **pool: Any,
    ) -> None:
        actors, cpus = count("actors", actors), count("cpus_per_actor", cpus_per_actor)
        restarts = restart_limit(on_failure, max_restarts)
        if seed is None:
            seed = np.random.SeedSequence()
        elif not isinstance(seed, np.random.SeedSequence):
            seed = count("seed", seed, 0, np.inf)
        if not isinstance(env, ActorSpec):
            if pool.get("num_workers") is None:
                pool["num_workers"] = DefaultWorkers(cpus)
            pool |= {"on_failure": on_failure, "max_restarts": max_restarts}
            env = ActorSpec.of(env, policy, pool, {"info_keys": info_keys, "record": record})
        self.heed: Callable[[], object] = lambda: None  # as that of `rollout.Collector`
        self._lag = count("lag", lag, 0)
        self._policy = policy
        self._sent = dict(policy) if isinstance(policy, Mapping) else {None: policy}
        self._version = Version()
        self._request: dict[str, int] = {}  # what the calls under way have asked for
        self._finished: Any = None  # a result that Ctrl-C kept from being returned
        self._supervisor = Supervisor(
            PackedSpec(env),
            seed,
            address,
            restarts,
            seconds("placement_timeout", placement_timeout),
            seconds("close_timeout", pool.get("close_timeout", CLOSE_TIMEOUT)),
        )
        self._actors = self._supervisor.actors
        self._finalizer = weakref.finalize(self, self._supervisor.close)
        try:
            with self._deferring_interrupts() as check:
                self._supervisor.create(actors, cpus, dict(actor_options or {}))
                self._supervisor.start(check)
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
            if request != self._request:
                self._need_no_calls("an earlier collect() of another size")
            with self._deferring_interrupts() as check:
                self._request = request
                for _ in self._gather(check, "collect", lambda _: request, self._lag + 1):
                    pass
                self._finished = merge.rollouts([a.calls[0].value for a in self._actors])
                for actor in self._actors:
                    actor.calls.popleft()
        finished, self._finished = self._finished, None
        return finished

    def flush(self) -> RolloutT:
        """Stop the actors, and return every row that has not been returned or lost."""
        with self._deferring_interrupts() as check:
            if not self._supervisor.closed:
                self._supervisor.flush(check)
            parts = [self._finished] if self._finished is not None else []
            parts += self._values()
            self._finished = merge.rollouts(
                parts or [merge.no_rows(self.observation_space, self.action_space)]
            )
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

        with self._deferring_interrupts() as check:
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
                for actor in self._actors:
                    actor.halt()
                    actor.calls.clear()

    # The policy

    @property
    def policy(self) -> Any:
        """The driver's copy. Changes to it reach the actors only when it is assigned again."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._need_open()
        by_role = dict(policies(policy, self._has_roles))
        shipped = packed(policy, "the policy", Portable)
        number = self.version + 1
        since = {
            role: self._version.since.get(role, 0)
            if identical(each, self._sent.get(role))
            else number
            for role, each in by_role.items()
        }
        self._version = Version(number, ray.put(shipped), since)
        self._policy, self._sent = policy, by_role

    @property
    def version(self) -> int:
        """0 at first, and one more for each new policy or set of weights."""
        return self._version.number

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
        references = {role: ray.put(each) for role, each in by_role.items()}
        self._version = replace(
            self._version, number=self.version + 1, weights={**self._version.weights, **references}
        )
        return self.version

    # Looking at the cluster

    @property
    def num_envs(self) -> int:
        return sum(len(actor.env_ids) for actor in self._actors)

    @property
    def observation_space(self) -> Any:
        return merge.spaces([actor.spaces[0] for actor in self._actors])

    @property
    def action_space(self) -> Any:
        return merge.spaces([actor.spaces[1] for actor in self._actors])

    def stats(self) -> dict[str, Any]:
        """Those of `Pool`, as of each actor's last reply: counts are summed, times averaged."""
        stats = merge.stats([actor.stats for actor in self._actors])
        return stats | {"restarts": stats["restarts"] + self._supervisor.restarts}

    def close(self) -> None:
        """Close every env and end the actors, in bounded time. Raises what an env's close() did.

        `flush` still returns the rows that the actors held, also if an env hangs.
        """
        if errors := self._finalizer():
            raise errors[0]

    def __enter__(self) -> "Collector[RolloutT, EpisodesT]":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finalizer()  # an error in closing must not hide the first

    def _gather(
        self, check: Check, method: str, arguments: Callable[[ActorHandle], Any], depth: int
    ) -> Iterator[None]:
        """Keep `depth` calls under way in each actor, until the oldest of each is back."""
        while True:
            self._supervisor.start(check)
            for actor in self._actors:
                while len(actor.calls) < depth:
                    actor.submit(self._version, method, arguments(actor))
            oldest = {a: a.calls[0] for a in self._actors if a.calls[0].pending}
            if not oldest:
                return
            for actor in self._supervisor.ready(oldest, check):
                self._supervisor.receive(actor, oldest[actor])
            yield

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[Check]:
        """Ctrl-C takes effect only where the function that this gives is called."""
        with Deferral() as deferral:

            def check() -> None:
                deferral.check()
                self.heed()

            yield check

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
