"""PufferLib over the same Python envs. It hands out views of its buffers, not copies."""

from contextlib import closing
from functools import partial
from typing import Any

from pufferlib.emulation import GymnasiumPufferEnv
from pufferlib.vector import Multiprocessing, Serial

from bench.contenders import Counts, without_filler
from bench.spec import Workload


def serial(workload: Workload) -> Counts:
    return _step(workload, Serial)


def multiprocessing(
    workload: Workload, workers: int, workers_per_batch: int = 1, **settings: Any
) -> Counts:
    """Use at most `workers`: PufferLib needs a number that divides the envs."""
    workers = max(n for n in range(1, workers + 1) if workload.num_envs % n == 0)
    batch_size = workload.num_envs // workers * workers_per_batch
    return _step(
        workload,
        Multiprocessing,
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
