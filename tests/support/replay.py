"""A replay buffer as a plain list, and a check that a `Replay` samples just what that holds."""

from typing import Any, NamedTuple

import numpy as np

from rollout import Ragged


class Step(NamedTuple):
    key: tuple
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: bool
    truncated: bool


def hashable_rows(column):
    if isinstance(column, dict):
        names = sorted(column)
        return [
            tuple(zip(names, row, strict=True))
            for row in hashable_rows(tuple(map(column.get, names)))
        ]
    if isinstance(column, tuple):
        return list(zip(*map(hashable_rows, column), strict=True))
    if isinstance(column, Ragged):
        return [tuple(hashable_rows(row)) for row in column]
    if column.dtype.hasobject:
        return list(map(repr, column))
    return [(column.dtype.str, row.shape, row.tobytes()) for row in column]


class ListReplay:
    def __init__(self, capacity, n_step=1, gamma=0.99):
        self.capacity, self.n_step, self.gamma, self.steps = capacity, n_step, gamma, []

    def add(self, data):
        keys = zip(data.origin.tolist(), data.life.tolist(), data.step.tolist(), strict=True)
        obs, action, next_obs = map(hashable_rows, (data.obs, data.action, data[:].next_obs))
        columns = keys, obs, action, data.reward, next_obs, data.terminated, data.truncated
        self.steps = [*self.steps, *map(Step, *columns)][-self.capacity :]

    def transitions(self):
        by_key = {step.key: step for step in self.steps}
        for first in self.steps:
            last, reward, discount = first, first.reward, self.gamma
            for _ in range(self.n_step - 1):
                following = by_key.get((*last.key[:2], last.key[2] + 1))
                if last.terminated or last.truncated or following is None:
                    break
                last, reward = following, reward + discount * following.reward
                discount *= self.gamma
            discount *= not last.terminated
            yield first.obs, first.action, rounded(reward), last.next_obs, rounded(discount)


def rounded(numbers):
    return tuple(np.ravel(numbers).round(9).tolist())


def sampled(replay, n=None):
    """By default so many that each row is all but sure to be among them."""
    sample = replay.sample(n or 16 * len(replay))
    obs, action, next_obs = map(hashable_rows, (sample.obs, sample.action, sample.next_obs))
    reward, discount = map(rounded, sample.reward), map(rounded, sample.discount)
    return list(zip(obs, action, reward, next_obs, discount, strict=True))


def assert_agree(replay, oracle):
    assert len(replay) == len(oracle.steps)
    if len(replay):
        assert set(sampled(replay)) == set(oracle.transitions())
