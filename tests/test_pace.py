"""The automatic minimum, and the CPUs that workers get."""

import os
import random
import time
from functools import partial
from statistics import median

import pytest

import rollout
from tests.envs import Counter, zeros


class Uneven(Counter):
    def step(self, action):
        time.sleep(random.expovariate(1 / 0.020))
        return super().step(action)


@pytest.fixture
def two_cpus():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    yield sorted(allowed)[:2]
    os.sched_setaffinity(0, allowed)


def test_a_worker_is_pinned_only_while_there_is_one_per_cpu(two_cpus):
    def settles_on(affinities):
        deadline = time.monotonic() + 30
        while pool.apply(lambda env: os.sched_getaffinity(0)) != affinities:
            pool.send(zeros(pool.recv(wait_all=True)))
            if time.monotonic() > deadline:
                return False
        return True

    with rollout.Pool(partial(Counter, delay=2e-4), num_workers=len(two_cpus)) as pool:
        assert settles_on([{cpu} for cpu in two_cpus])
        pool.add_workers(1)
        assert settles_on([set(two_cpus)] * (len(two_cpus) + 1))


def test_a_costly_policy_raises_the_automatic_minimum():
    with rollout.Pool(Counter, 4, num_workers=2) as pool:
        assert pool.min_process_steps == 2
        for _ in range(40):
            batch = pool.recv()
            time.sleep(0.005)
            pool.send(zeros(batch))
        assert pool.min_process_steps == 4


def test_work_after_sending_counts_where_it_takes_a_workers_cpu(two_cpus):
    with rollout.Pool(partial(Counter, delay=0.001), 4, num_workers=2) as pool:
        for _ in range(40):
            pool.send(zeros(pool.recv()))
            until = time.thread_time() + 0.010
            while time.thread_time() < until:
                pass
        assert pool.min_process_steps == 4


def test_uneven_envs_keep_the_minimum_low():
    minimums = []
    with rollout.Pool(Uneven, 16, num_workers=8, seed=0) as pool:
        for _ in range(150):
            batch = pool.recv()
            time.sleep(0.002)
            pool.send(zeros(batch))
            minimums.append(pool.min_process_steps)
    assert 2 <= median(minimums[75:]) <= 4
