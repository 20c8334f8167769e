"""On real envs, every transition equals what a plain serial loop gives."""

import copy
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import rollout
from rollout import _tree as tree
from tests.support.envs import atari

ENVS = {
    "cartpole": partial(gym.make, "CartPole-v1"),
    "pendulum": partial(gym.make, "Pendulum-v1", max_episode_steps=13),
    "blackjack": partial(gym.make, "Blackjack-v1"),
    "cheetah": partial(gym.make, "HalfCheetah-v5", max_episode_steps=13),
    "atari": atari,
}
SEEDS = [11, 12, 13, 14, 15, 16, 17]  # seven envs divide evenly among none of the worker counts
STEPS = 40


@cache
def serial(name):
    """For each env, its (obs, info, action, reward, terminated, truncated, next obs, info)."""
    histories = []
    for seed in SEEDS:
        env = ENVS[name]()
        env.action_space.seed(seed)
        start, history = copy.deepcopy(env.reset(seed=seed)), []
        for _ in range(2 * STEPS):
            action = env.action_space.sample()
            obs, reward, terminated, truncated, info = copy.deepcopy(env.step(action))
            history.append((*start, action, reward, terminated, truncated, obs, info))
            start = copy.deepcopy(env.reset()) if terminated or truncated else (obs, info)
        env.close()
        histories.append(history)
    return histories


def assert_row(batch, row, expected):
    np.testing.assert_equal(tree.take(batch, row), expected)


@pytest.mark.parametrize("num_workers", [0, 1, 2, 5])
@pytest.mark.parametrize("name", ENVS)
def test_pool_and_collector_match_a_serial_loop(name, num_workers):
    histories, clock = serial(name), np.zeros(len(SEEDS), int)

    def policy(batch):
        actions = [histories[env][clock[env]][2] for env in batch.env_id]
        clock[batch.env_id] += 1
        return np.array(actions)

    with rollout.Pool(ENVS[name], len(SEEDS), num_workers=num_workers, seed=SEEDS) as pool:
        while pool.in_flight or not clock.any():
            batch = pool.recv()
            outcomes = batch.outcomes
            for row, env in enumerate(outcomes.env_id):
                *_, reward, terminated, truncated, obs, info = histories[env][clock[env] - 1]
                assert outcomes.reward[row] == reward
                assert (outcomes.terminated[row], outcomes.truncated[row]) == (
                    terminated,
                    truncated,
                )
                assert_row(outcomes.next_obs, row, obs)
                assert data_equivalence(outcomes.infos[row], info, exact=True)
            for row, env in enumerate(batch.env_id):
                obs, info, *_ = histories[env][clock[env]]
                assert_row(batch.obs, row, obs)
                assert data_equivalence(batch.infos[row], info, exact=True)
                assert batch.first[row] == (
                    not clock[env] or any(histories[env][clock[env] - 1][4:6])
                )
            going_on = batch.env_id[clock[batch.env_id] < STEPS]
            pool.send(policy(rollout.Batch.of(env_id=going_on)), going_on)
        assert (clock == STEPS).all()
        data = rollout.Collector(pool, policy).collect(steps=STEPS)

    assert data.t.tolist() == np.repeat(range(STEPS), len(SEEDS)).tolist()
    assert data.env_id.tolist() == list(range(len(SEEDS))) * STEPS
    for row, (t, env) in enumerate(zip(data.t, data.env_id, strict=True)):
        obs, _, action, reward, terminated, truncated, next_obs, _ = histories[env][STEPS + t]
        found = data.obs, data.action, data.reward, data.terminated, data.truncated, data.next_obs
        assert_row(found, row, (obs, action, reward, terminated, truncated, next_obs))
