"""rollout's own interface. Its adapters are timed in the modules of the libraries they serve."""

from functools import partial
from typing import Any

import rollout
from bench.compare.contenders import Counts, moderate_steps
from bench.compare.spec import CPUS, Workload


def plain(workload: Workload, **settings: Any) -> Counts:
    return _step(workload, rollout.Pool(workload.make_env, workload.num_envs, seed=0, **settings))


def batched(workload: Workload, hosts: int = CPUS) -> Counts:
    """The envs are split evenly between `hosts` vector envs."""
    make_host = partial(workload.make_env, workload.num_envs // hosts)
    return _step(workload, rollout.Pool(make_host, hosts, seed=0))


def collector(workload: Workload, steps: int | None = None, **settings: Any) -> Counts:
    with rollout.Pool(workload.make_env, workload.num_envs, seed=0, **settings) as pool:
        policy = workload.make_policy()
        collector = rollout.Collector(pool, lambda batch: policy(batch.obs))
        steps = steps or moderate_steps(pool.recv().obs, workload.num_envs)
        while True:
            data = collector.collect(steps=steps)  # A learner holds the last one meanwhile.
            yield len(data)


def _step(workload: Workload, pool: rollout.Pool) -> Counts:
    with pool:
        policy = workload.make_policy()
        while True:
            batch = pool.recv()
            pool.send(policy(batch.obs))
            yield len(batch.outcomes)
