"""The automatic minimum, and the CPUs that workers get."""

import os
import random
import time
from functools import partial
from statistics import median

import psutil
import pytest

import rollout
from tests.support.envs import Counter, zeros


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


class Misplaced(Counter):
    """Notes the CPU of each step, and then moves its worker to the first, as a scheduler may."""

    def step(self, action):
        self.cpu, allowed = psutil.Process().cpu_num(), os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        os.sched_setaffinity(0, allowed)
        return super().step(action)


@pytest.mark.linux
def test_each_worker_goes_back_to_its_own_cpu_while_there_is_one_per_cpu(two_cpus):
    deadline, in_a_row = time.monotonic() + 30, 0
    with rollout.Pool(Misplaced, num_workers=len(two_cpus)) as pool:
        while in_a_row < 30:
            assert time.monotonic() < deadline
            pool.send(zeros(pool.recv(wait_all=True)))
            in_a_row = in_a_row + 1 if sorted(pool.get_attr("cpu")) == two_cpus else 0


def test_a_costly_policy_raises_the_automatic_minimum():
    with rollout.Pool(Counter, 4, num_workers=2) as pool:
        assert pool.min_process_steps == 2
        for _ in range(40):
            batch = pool.recv()
            time.sleep(0.005)
            pool.send(zeros(batch))
        assert pool.min_process_steps == 4


@pytest.mark.linux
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
