"""`Collector`'s calls, shared out among actors."""

import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
import ray

from rollout.arguments import count, seconds
from rollout.errors import UsageError
from rollout.interrupts import Deferral
from rollout.ray import merge
from rollout.ray.actor import Recipe, RunSeed, Shipment, Version, packed
from rollout.ray.fleet import Fleet
from rollout.ray.remote import Remote
from rollout.seeds import Seed, Seeds

S = TypeVar("S", bound="BaseCollector")
_WATCH_SECONDS = 0.5


class BaseCollector:
    """Collects with actors that are built from a `Recipe`. See `Collector` for the keywords."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        actors: int,
        cpus_per_actor: int = 1,
        address: str | None = None,
        seed: RunSeed | None = None,
        lag: int = 0,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 10,
        placement_timeout: float = 600.0,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        actors, cpus = count("actors", actors), count("cpus_per_actor", cpus_per_actor)
        if on_failure not in ("raise", "restart"):
            raise ValueError(
                f"expected on_failure to be 'raise' or 'restart', found {on_failure!r}"
            )
        if seed is None:
            seed = np.random.SeedSequence()
        elif not isinstance(seed, np.random.SeedSequence):
            seed = count("seed", seed, 0, np.inf)
        self._lag = count("lag", lag, 0)
        self._policy: Any = None
        self._version = Version()
        self._request: dict[str, int] = {}  # what the calls under way have asked for
        self._finished: Any = None  # a result that Ctrl-C kept from being returned
        self._fleet = Fleet(
            Shipment.of(recipe),
            seed,
            address,
            count("max_restarts", max_restarts, 0) if on_failure == "restart" else None,
            seconds("placement_timeout", placement_timeout) or 0,
        )
        self._remotes = self._fleet.remotes
        self._finalizer = weakref.finalize(self, self._fleet.close)
        try:
            with Deferral() as deferral:
                self._fleet.hire(actors, cpus, dict(actor_options or {}))
                self._fleet.start(deferral)
        except BaseException:
            self._finalizer()
            raise

    def collect(self, *, steps: int | None = None, total: int | None = None) -> Any:
        """A `Rollout` of `steps` steps of every env, or of at least `total` rows in equal shares.

        If it is interrupted, it keeps its rows: `flush` returns them, and `collect` goes on.
        """
        if (steps is None) == (total is None):
            raise TypeError("expected either steps or total")
        if total is None:
            request = {"steps": count("steps", steps)}
        else:
            request = {"total": -(-count("total", total) // len(self._remotes))}
        if self._finished is None:
            if request != self._request:
                self._need_no_calls("an earlier collect() of another size")
            with Deferral() as deferral:
                self._request = request
                for _ in self._gather(deferral, "collect", lambda _: request, self._lag + 1):
                    pass
                self._finished = merge.rollouts([r.calls[0].value for r in self._remotes])
                for remote in self._remotes:
                    remote.calls.popleft()
        finished, self._finished = self._finished, None
        return finished

    def flush(self) -> Any:
        """Stop the actors, and return every row that has not been returned or lost."""
        with Deferral() as deferral:
            if not self._fleet.closed:
                self._drain(deferral)
            parts = [self._finished] if self._finished is not None else []
            parts += self._values()
            self._finished = merge.rollouts(
                parts or [merge.no_rows(self.observation_space, self.action_space)]
            )
            for remote in self._remotes:
                remote.calls.clear()
        finished, self._finished = self._finished, None
        return finished

    def evaluate(
        self, episodes: int, seed: Seed = None, *, watch: Callable[[Any], object] | None = None
    ) -> Any:
        """`Episodes` for that many whole env episodes. Every env is reset before and after.

        `watch` gets the episodes so far about twice a second, and when the call is cut short.
        """
        share, extra = divmod(count("episodes", episodes), self.num_envs)
        Seeds(seed, range(self.num_envs))  # refuses a bad one before any actor starts
        self._need_no_calls("an earlier collect()")

        def arguments(remote: Remote) -> dict[str, Any]:
            ids = remote.env_ids
            listed = isinstance(seed, list | tuple | range | np.ndarray)
            return {
                "episodes": sum(share + (env_id < extra) for env_id in ids),
                "seed": [seed[env_id] for env_id in ids] if listed else seed,  # type: ignore[index]
            }

        def report() -> None:
            if watch is not None:
                self._fleet.ask_progress()
                if so_far := self._values():
                    watch(merge.episodes(so_far))

        with Deferral() as deferral:
            reported_at = time.monotonic()
            try:
                for _ in self._gather(deferral, "evaluate", arguments, 1):
                    if time.monotonic() - reported_at > _WATCH_SECONDS:
                        reported_at = time.monotonic()
                        report()
                return merge.episodes(self._values())
            except BaseException:
                report()
                raise
            finally:
                for remote in self._remotes:
                    remote.halt()
                    remote.calls.clear()

    # The policy

    @property
    def policy(self) -> Any:
        """The driver's copy. Changes to it reach the actors only when it is assigned again."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._need_open()
        check_policy(policy, self._has_roles)
        self._version = Version(self.version + 1, ray.put(packed(policy)))
        self._policy = policy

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
        for role in by_role if self._policy is not None else ():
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
        return sum(len(remote.env_ids) for remote in self._remotes)

    @property
    def observation_space(self) -> Any:
        return merge.spaces([remote.spaces[0] for remote in self._remotes])

    @property
    def action_space(self) -> Any:
        return merge.spaces([remote.spaces[1] for remote in self._remotes])

    def stats(self) -> dict[str, Any]:
        """Those of `Pool`, as of each actor's last reply: counts are summed, times averaged."""
        stats = merge.stats([remote.stats for remote in self._remotes])
        return stats | {"restarts": stats["restarts"] + self._fleet.restarts}

    def close(self) -> None:
        """Close every env and end the actors, in bounded time. Raises what an env's close() did."""
        if errors := self._finalizer():
            raise errors[0]

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finalizer()  # an error in closing must not hide the first

    def _gather(
        self, deferral: Deferral, method: str, arguments: Callable[[Remote], Any], depth: int
    ) -> Iterator[None]:
        """Keep `depth` calls under way in each actor, until the oldest of each is back."""
        while True:
            self._fleet.start(deferral)
            for remote in self._remotes:
                while len(remote.calls) < depth:
                    remote.submit(self._version, method, arguments(remote))
            oldest = {r: r.calls[0] for r in self._remotes if r.calls[0].pending}
            if not oldest:
                return
            for remote in self._fleet.ready(oldest, deferral):
                self._fleet.receive(remote, oldest[remote])
            yield

    def _drain(self, deferral: Deferral) -> None:
        """Wait for every call under way. A failure only warns, since the rows come first."""
        for remote in self._remotes:
            if remote.started:
                remote.halt()
                remote.submit(self._version, "flush", {})
        while True:
            # In reverse, so that each actor's oldest call is the one that stays.
            awaited = {r: c for r in self._remotes for c in reversed(r.calls) if c.pending}
            if not awaited:
                return
            for remote in self._fleet.ready(awaited, deferral):
                known = self._fleet.refusal
                try:
                    self._fleet.receive(remote, awaited[remote])
                except Exception as error:
                    warnings.warn(f"{remote} failed: {error}", RuntimeWarning, stacklevel=3)
                if self._fleet.refusal is not known:
                    warnings.warn(str(self._fleet.refusal), RuntimeWarning, stacklevel=3)

    def _values(self) -> list[Any]:
        return [c.value for r in self._remotes for c in r.calls if c.value is not None]

    @property
    def _has_roles(self) -> bool:
        return isinstance(self._remotes[0].spaces[0], dict)

    def _need_open(self) -> None:
        if self._fleet.closed:
            raise UsageError("the collector is closed")

    def _need_no_calls(self, whose: str) -> None:
        if self._fleet.refusal is not None:
            raise self._fleet.refusal
        if self._finished is not None or any(remote.calls for remote in self._remotes):
            raise UsageError(f"the actors still hold rows of {whose}: flush() them first")


def check_policy(policy: Any, has_roles: bool) -> None:
    policies = policy.values() if isinstance(policy, Mapping) else [policy]
    if isinstance(policy, Mapping) != has_roles or not all(map(callable, policies)):
        expected = "a dict of functions by role" if has_roles else "a function of a batch"
        raise TypeError(f"expected the policy to be {expected}, found {policy!r}")
