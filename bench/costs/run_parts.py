"""Envs and a policy for the configs of `bench.costs.runs` to name. Workers import this."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np

from bench.envs import Null


def tiny() -> gym.Env:
    return Null((1,))


def huge() -> gym.Env:
    """Full-HD frames of noise, the worst case for compression."""
    env = Null((1080, 1920, 3), np.uint8)
    env.obs = np.random.default_rng().integers(256, size=env.obs.shape, dtype=np.uint8)
    return env


def coin(*_: gym.Space) -> Callable[..., np.ndarray]:
    return lambda batch: np.random.random(len(batch)) < 0.5
