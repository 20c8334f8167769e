"""PufferLib over the same Python envs. It hands out views of its buffers, not copies."""

import os
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any

import pufferlib.vector
from pufferlib.emulation import GymnasiumPufferEnv
from pufferlib.vector import MAIN, Multiprocessing, Serial

from bench.compare.contenders import Counts, without_filler
from bench.compare.spec import Workload


class Yielding(Multiprocessing):
    """With `sched_yield` in both spin loops, to show how much its spinning costs."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        # A worker reads the clock on each turn of its loop, and the caller a worker's flag.
        pufferlib.vector.time = SimpleNamespace(time=_yield_and_tell_time, sleep=time.sleep)
        super().__init__(*arguments, **settings)
        self.buf["semaphores"] = YieldingFlags(self.buf["semaphores"])


class YieldingFlags:
    def __init__(self, flags: Any) -> None:
        self._flags = flags

    def __getitem__(self, worker: int) -> int:
        if self._flags[worker] < MAIN:
            os.sched_yield()
        return self._flags[worker]

    def __setitem__(self, workers: Any, flag: int) -> None:
        self._flags[workers] = flag


def _yield_and_tell_time() -> float:
    os.sched_yield()
    return time.time()


def serial(workload: Workload) -> Counts:
    return _step(workload, Serial)


def multiprocessing(
    workload: Workload, workers: int, yielding: bool = False, **settings: Any
) -> Counts:
    """Use at most `workers`: PufferLib needs a number that divides the envs."""
    workers = max(n for n in range(1, workers + 1) if workload.num_envs % n == 0)
    batch_size = workload.num_envs // workers
    return _step(
        workload,
        Yielding if yielding else Multiprocessing,
        num_workers=workers,
        batch_size=batch_size,
        overwork=True,
        **settings,
    )


def _step(workload: Workload, backend: type, **settings: Any) -> Counts:
    # `pufferlib.vector.make` refuses `sync_traj`, so the backend is built directly.
    count = workload.num_envs
    create = partial(GymnasiumPufferEnv, env_creator=workload.make_env)
    with closing(backend([create] * count, [()] * count, [{}] * count, count, **settings)) as envs:
        policy = workload.make_policy()
        envs.async_reset(seed=0)
        while True:
            obs, _, terminated, truncated, _, _, _ = envs.recv()
            steps = without_filler(terminated, truncated)  # Sending overwrites the flags.
            envs.send(policy(obs))
            yield steps
