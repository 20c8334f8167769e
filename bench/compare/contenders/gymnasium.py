"""Gymnasium's vector envs, and rollout's stand-in for them."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from bench.compare.contenders import Counts, arrays_in, moderate_steps, without_filler
from bench.compare.spec import Workload


def serial(workload: Workload, **settings: Any) -> Counts:
    return _build_and_step(workload, SyncVectorEnv, settings)


def subprocess(workload: Workload, **settings: Any) -> Counts:
    return _build_and_step(workload, AsyncVectorEnv, settings)


def adapter(workload: Workload, **settings: Any) -> Counts:
    from rollout.adapters.gymnasium import VectorEnv

    return _build_and_step(workload, VectorEnv, settings)


def batched(workload: Workload) -> Counts:
    """One NumPy-vectorised env in the caller's process."""
    return _step(workload, workload.make_env(workload.num_envs))


def stored(workload: Workload, steps: int | None = None) -> Counts:
    """A serial loop that keeps its rollout in arrays allocated once."""
    with closing(SyncVectorEnv([workload.make_env] * workload.num_envs, copy=False)) as envs:
        policy = workload.make_policy()
        obs, _ = envs.reset(seed=0)
        steps = steps or moderate_steps(obs, workload.num_envs)
        # Without `copy`, each step fills the same arrays.
        columns = [(_rows_like(array, steps), array) for array in arrays_in(obs)]
        actions = _rows_like(policy(obs), steps)
        rewards = np.empty((steps, workload.num_envs))
        terminated, truncated = np.empty((2, steps, workload.num_envs), bool)
        while True:
            for t in range(steps):
                for column, array in columns:
                    column[t] = array
                actions[t] = policy(obs)
                obs, rewards[t], terminated[t], truncated[t], _ = envs.step(actions[t])
            yield without_filler(terminated.ravel(), truncated.ravel())


def _rows_like(array: np.ndarray, steps: int) -> np.ndarray:
    return np.empty((steps, *array.shape), array.dtype)


def _build_and_step(workload: Workload, build: Callable[..., VectorEnv], settings: dict) -> Counts:
    return _step(workload, build([workload.make_env] * workload.num_envs, **settings))


def _step(workload: Workload, envs: VectorEnv) -> Counts:
    with closing(envs):
        policy = workload.make_policy()
        has_filler = envs.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
        obs, _ = envs.reset(seed=0)
        while True:
            obs, _, terminated, truncated, _ = envs.step(policy(obs))
            yield without_filler(terminated, truncated) if has_filler else len(obs)
