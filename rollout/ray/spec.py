"""How an actor builds its pool, policy and collector."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from rollout._codec import codecs
from rollout._codec.pickling import Packed
from rollout._codec.portable import Portable
from rollout._collect.collector import Collector
from rollout._inheritance import registry
from rollout._pool.arguments import packed, policies
from rollout._pool.pool import Pool
from rollout.ray.noise import reseed

RunSeed = int | np.random.SeedSequence


class Launch(NamedTuple):
    """What sets one start of one actor apart."""

    first_env_id: int
    seed: RunSeed  # the run's own, until the actor is replaced
    own_seed: np.random.SeedSequence  # shared with no other actor


class ActorSpec(NamedTuple):
    make_pool: Callable[..., Pool]  # takes `seed` and `first_env_id`
    make_policy: Callable[[Pool, Launch], Any]
    make_collector: Callable[[Pool, Any], Collector]

    @classmethod
    def of(
        cls, env: Any, policy: Any, pool: dict[str, Any], collector: dict[str, Any]
    ) -> "ActorSpec":
        """From the arguments of `Pool` and `Collector`."""
        inspect.signature(Pool).bind(env, **pool)  # a misspelt keyword need not wait for Ray
        if "first_env_id" in pool:
            raise TypeError("first_env_id cannot be given: each actor gets its own")
        policies(policy, pool.get("roles") is not None)
        shipped = packed(policy, "the policy", Portable)
        return cls(
            partial(Pool, env, **pool), partial(_first, shipped), partial(Collector, **collector)
        )


class PackedSpec:
    """A spec, with the state of the driver that its pickles rely on."""

    def __init__(self, spec: ActorSpec) -> None:
        self._spec = packed(spec, "the env and policy")
        self._registry = registry.export()
        self._codecs = Packed(codecs.registered)

    def unpack(self) -> ActorSpec:
        if self._registry:
            registry.install(self._registry)
        codecs.registered.update(self._codecs.unpack())
        return self._spec.unpack()


def unpack_policy(shipped: Portable, launch: Launch, version: int) -> Any:
    """An actor's copy, with noise that no other actor or version has."""
    policy = shipped.unpack(gpus=bool(ray.get_gpu_ids()))  # Ray does not hide unreserved ones
    seed = launch.own_seed
    reseed(policy, np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, version)))
    return policy


def _first(shipped: Any, pool: Pool, launch: Launch) -> Any:
    return unpack_policy(shipped, launch, 0)
