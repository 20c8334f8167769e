"""EnvPool, which runs its own C++ version of an env."""

from typing import Any

import envpool

from bench.compare.contenders import Counts, without_filler
from bench.compare.spec import CPUS, Workload


def threads(
    workload: Workload, task: str, batches: int = 1, num_threads: int = CPUS, **settings: Any
) -> Counts:
    """Step in lock-step or, with several `batches`, asynchronously."""
    envs = envpool.make_gymnasium(
        task,
        num_envs=workload.num_envs,
        batch_size=workload.num_envs // batches,
        num_threads=num_threads,
        seed=0,
        **settings,
    )
    policy = workload.make_policy()
    envs.async_reset()
    while True:
        obs, _, terminated, truncated, info = envs.recv()
        envs.send(policy(obs), info["env_id"])
        yield without_filler(terminated, truncated)
