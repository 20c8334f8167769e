"""Where actions come from. Every contender of a workload gets the same source."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import gymnasium as gym
import numpy as np

Policy = Callable[[np.ndarray], np.ndarray]

DRAWS = 509  # A prime, so that episodes of a fixed length do not repeat.


def draw_actions(space: gym.Space, rows: int) -> list[np.ndarray]:
    """Draw `DRAWS` batches of random actions, the same ones on every run."""
    batch_space = gym.vector.utils.batch_space(space, rows)
    batch_space.seed(0)
    return [batch_space.sample() for _ in range(DRAWS)]


def predrawn(space: gym.Space, max_rows: int) -> Policy:
    draws = cycle(draw_actions(space, max_rows))
    return lambda obs: next(draws)[: len(obs)]


def nested(space: gym.Space, max_rows: int) -> Policy:
    """The same, also for observations that are dicts or tuples."""
    draw = predrawn(space, max_rows)

    def policy(obs: Any) -> np.ndarray:
        while isinstance(obs, dict | tuple):
            obs = obs[next(iter(obs))] if isinstance(obs, dict) else obs[0]
        return draw(obs)

    return policy


def reading(space: gym.Space, max_rows: int) -> Policy:
    """The same after a pass over every byte, which a mapped batch might make dearer than a copy."""
    draw = predrawn(space, max_rows)

    def policy(obs: np.ndarray) -> np.ndarray:
        obs.max()
        return draw(obs)

    return policy


def legal(space: gym.spaces.Discrete, max_rows: int) -> Policy:
    """A random move among those that `obs["action_mask"]` allows."""
    noise = cycle(np.random.default_rng(0).uniform(1, 2, (DRAWS, max_rows, space.n)))

    def policy(obs: Any) -> np.ndarray:
        mask = obs["action_mask"]
        return (mask * next(noise)[: len(mask)]).argmax(axis=1)

    return policy


def cartpole_mlp(space: gym.spaces.Discrete, max_rows: int) -> Policy:
    """A 64x64 network, sampled by adding Gumbel noise to its logits."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    choices = int(space.n)
    network = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, choices)
    )
    noise = cycle(np.random.default_rng(0).gumbel(size=(DRAWS, max_rows, choices)))

    def policy(obs: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            logits = network(torch.from_numpy(obs)).numpy()
        return (logits + next(noise)[: len(obs)]).argmax(axis=1)

    return policy
