"""The collector that a config's `[cluster]` describes."""

from functools import partial
from typing import Any

from rollout._pool.pool import Pool
from rollout._pool.settings import DefaultWorkers
from rollout.actors.noise import reseed
from rollout.actors.spec import ActorSpec, Launch
from rollout.ray import Collector
from rollout.runs.config import ClusterTable, Config, RunSeed


def build_cluster(config: Config, cluster: ClusterTable, seed: RunSeed) -> Collector:
    build_pool = partial(config.build_pool, num_workers=DefaultWorkers(cluster.cpus_per_actor))
    keys = "on_failure", "max_restarts", "close_timeout"
    failures = {key: getattr(config.pool, key) for key in keys}
    return Collector(
        ActorSpec(build_pool, partial(_policy, config), config.build_collector),
        policy=None,
        actors=cluster.actors,
        cpus_per_actor=cluster.cpus_per_actor,
        address=cluster.address,
        seed=seed,
        **{key: value for key, value in failures.items() if value is not None},
    )


def _policy(config: Config, pool: Pool, launch: Launch) -> Any:
    if config.policy.factory is None:  # the built-in policy tells envs apart by id
        return config.build_policy(pool, launch.seed)
    policy = config.build_policy(pool, launch.own_seed)
    reseed(policy, launch.own_seed)  # the factory may have used a seed of its own
    return policy
