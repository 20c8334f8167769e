"""The collector that a config's `[cluster]` describes."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from rollout._pool.pool import Pool
from rollout._pool.settings import DefaultWorkers
from rollout.actors import Collector
from rollout.actors.base import ActorCollector
from rollout.actors.noise import reseed
from rollout.actors.spec import ActorSpec, Launch
from rollout.runs.config import ClusterTable, Config, RunSeed
from rollout.runs.onnx_policy import absolute

_SHARED_WITH_POOL = "start_method", "on_failure", "max_restarts", "step_timeout", "close_timeout"


def build_cluster(config: Config, cluster: ClusterTable, seed: RunSeed) -> ActorCollector:
    if files := config.policy.onnx:  # Ray's actors have another working directory
        config = replace(config, policy=replace(config.policy, onnx=absolute(files)))
    build_pool = partial(config.build_pool, num_workers=DefaultWorkers(cluster.cpus))
    spec = ActorSpec(build_pool, partial(_policy, config), config.build_collector)
    options: dict[str, Any] = {"actors": cluster.actors, "cpus_per_actor": cluster.cpus}
    for key in _SHARED_WITH_POOL:
        if (value := getattr(config.pool, key)) is not None:
            options[key] = value
    if not cluster.on_ray:
        return Collector(spec, None, seed=seed, **options)
    from rollout.ray import Collector as RayCollector

    return RayCollector(spec, None, seed=seed, address=cluster.address, **options)


def _policy(config: Config, pool: Pool, launch: Launch) -> Any:
    if config.policy.is_random:  # the built-in policy tells envs apart by id
        return config.build_policy(pool, launch.seed)
    policy = config.build_policy(pool, launch.own_seed)
    reseed(policy, launch.own_seed)  # the factory may have used a seed of its own
    return policy
