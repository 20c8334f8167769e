import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import rollout
from tests.support.envs import Counter


def counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize(("workers", "inside"), [(0, 3), (2, 1)])
def test_a_policy_gets_the_threads_that_workers_leave(workers, inside, monkeypatch):
    monkeypatch.setattr("rollout._collect.thread_pools.usable_cpus", lambda: 3)
    seen = set()

    def policy(batch):
        seen.update(counts())
        return np.zeros(len(batch), int)

    with rollout.Pool(Counter, 2, num_workers=workers, ordered=True) as pool, threadpool_limits(3):
        collector = rollout.Collector(pool, policy)
        collector.collect(steps=1)
        assert counts() == {3}
        collector.evaluate(1)
        assert counts() == {3}
    assert seen == {inside}
