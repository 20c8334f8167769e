"""How an actor builds its pool, policy and collector."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rollout._codec.portable import Portable
from rollout._collect.collector import Collector
from rollout._pool.arguments import packed, policies
from rollout._pool.pool import Pool
from rollout._pool.settings import DefaultWorkers
from rollout.actors.noise import reseed

RunSeed = int | np.random.SeedSequence


def words_of(seed: RunSeed) -> np.ndarray:
    root = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return root.generate_state(4)


class Launch(NamedTuple):
    """What sets one start of one actor apart."""

    first_env_id: int
    seed: RunSeed  # the run's own, until the actor is replaced
    own_seed: np.random.SeedSequence  # shared with no other actor
    gpus: bool = True  # whether the policy may use them


class ActorSpec(NamedTuple):
    make_pool: partial[Pool]  # takes `seed` and `first_env_id`
    make_policy: Callable[[Pool, Launch], Any]
    make_collector: Callable[[Pool, Any], Collector]

    @classmethod
    def of(cls, env: Any, policy: Any, workers: int, options: dict[str, Any]) -> "ActorSpec":
        """From the arguments of `Pool` and `Collector`. `workers` is the default number."""
        if isinstance(env, ActorSpec):
            return env
        pool = {key: value for key, value in options.items() if key not in ("seed", "lag")}
        keys = "info_keys", "record", "state_every"
        collector = {key: pool.pop(key) for key in keys if key in pool}
        inspect.signature(Pool).bind(env, **pool)  # a misspelt keyword need not wait for an actor
        if "first_env_id" in pool:
            raise TypeError("first_env_id cannot be given: each actor gets its own")
        if pool.get("num_workers") is None:
            pool["num_workers"] = DefaultWorkers(workers)
        policies(policy, pool.get("roles") is not None)
        shipped = packed(policy, "the policy", Portable)
        return cls(
            partial(Pool, env, **pool), partial(_first, shipped), partial(Collector, **collector)
        )


def unpack_policy(shipped: Portable, launch: Launch, version: int) -> Any:
    """An actor's copy, with noise that no other actor or version has."""
    policy = shipped.unpack(launch.gpus)
    seed = launch.own_seed
    reseed(policy, np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, version)))
    return policy


def _first(shipped: Any, pool: Pool, launch: Launch) -> Any:
    return unpack_policy(shipped, launch, 0)
