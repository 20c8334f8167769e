"""A replay buffer as a plain list, and a check that a `Replay` samples just what that holds."""

import copy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollout
from rollout import Ragged, Replay
from tests.support.envs import zeros

VECTOR = spaces.Box(-1, 1, (3,))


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


class Random(gym.Env):
    """Everything is random, and lives are short."""

    def __init__(self, observation_space=VECTOR, action_space=None, ending=0.08):
        self.observation_space, self.ending = copy.deepcopy(observation_space), ending
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        ends = self.np_random.random(2) < self.ending
        return self.observation_space.sample(), self.np_random.random(), *ends, {}


def calls(env, steps=(5, 1, 1, 9, 2), policy=zeros, envs=3):
    with rollout.Pool(env, num_envs=envs, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, policy)
        return [collector.collect(steps=count) for count in steps]


def check(parts, capacity=20, n_step=3, **options):
    replay = Replay(capacity, n_step=n_step, gamma=0.9, seed=0, **options)
    oracle = ListReplay(capacity, n_step, 0.9)
    for data in parts:
        replay.add(data)
        oracle.add(data)
        assert_agree(replay, oracle)
    return replay
