"""The two ways to make a collector on Ray: from Python objects, and from a config."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from rollout import collector
from rollout.arguments import Factory
from rollout.errors import UsageError
from rollout.pool import Pool
from rollout.ray.actor import Launch, Recipe, RunSeed
from rollout.ray.collector import BaseCollector, check_policy
from rollout.runs.config import Config
from rollout.seeds import seed_generators


class Collector(BaseCollector):
    """Each actor has a `Pool`, a `rollout.Collector` and a copy of the policy.

    Args:
        env: As for `Pool`.
        policy: As for `rollout.Collector`. It is pickled.
        actors: How many to start.
        cpus_per_actor: What each reserves, and by default its number of workers.
        address: Of a cluster. By default the Ray that is initialised, or else a new local one.
        seed: The seeds of envs, and of each actor's global generators, derive from it.
        lag: How many calls of `collect` the actors work ahead. With 0, they wait between calls.
        on_failure: With "restart", a lost actor is replaced, as is a worker inside an actor.
        max_restarts: For the actors in all, and for the workers of each.
        placement_timeout: Seconds to wait for Ray to find room for an actor.
        actor_options: More of Ray's options for each actor, such as `num_gpus`.
        info_keys, record: As for `rollout.Collector`.
        pool: `Pool`'s other keywords, which describe one actor.
    """

    def __init__(
        self,
        env: Factory | Sequence[Factory],
        policy: Any,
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
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        record: Iterable[str] | None = None,
        **pool: Any,
    ) -> None:
        inspect.signature(Pool).bind(env, **pool)  # a misspelt keyword need not wait for Ray
        if "first_env_id" in pool:
            raise TypeError("first_env_id cannot be given: each actor gets its own")
        check_policy(policy, pool.get("roles") is not None)
        if pool.get("num_workers") is None:
            pool["num_workers"] = cpus_per_actor
        failures: dict[str, Any] = {"on_failure": on_failure, "max_restarts": max_restarts}
        recipe = Recipe(
            partial(Pool, env, **pool, **failures),
            partial(_given_policy, policy),
            partial(collector.Collector, info_keys=info_keys, record=record),
        )
        super().__init__(
            recipe,
            actors=actors,
            cpus_per_actor=cpus_per_actor,
            address=address,
            seed=seed,
            lag=lag,
            placement_timeout=placement_timeout,
            actor_options=actor_options,
            **failures,
        )
        self._policy = policy


def from_config(config: Config, seed: RunSeed | None = None) -> BaseCollector:
    """The collector that `[cluster]` describes. `seed` is by default the config's."""
    cluster, pool = config.cluster, config.pool
    if cluster is None:
        raise UsageError("expected the config to have a [cluster] table")
    if pool.num_workers is None:
        pool = msgspec.structs.replace(pool, num_workers=cluster.cpus_per_actor)
        config = msgspec.structs.replace(config, pool=pool)
    failures = {key: getattr(pool, key) for key in ("on_failure", "max_restarts")}
    return BaseCollector(
        Recipe(config.build_pool, partial(_configured_policy, config), config.build_collector),
        actors=cluster.actors,
        cpus_per_actor=cluster.cpus_per_actor,
        address=cluster.address,
        seed=config.seed if seed is None else seed,
        **{key: value for key, value in failures.items() if value is not None},
    )


def _given_policy(policy: Any, pool: Pool, launch: Launch) -> Any:
    seed_generators(int(launch.own_seed.generate_state(1, np.uint32)[0]))
    return policy


def _configured_policy(config: Config, pool: Pool, launch: Launch) -> Any:
    # The built-in policy tells envs apart by id. A user's would draw the same noise in each actor.
    return config.build_policy(pool, launch.own_seed if config.policy.factory else launch.seed)
