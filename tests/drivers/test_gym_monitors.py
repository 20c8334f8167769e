"""Scores from the monitors of the old gym, inside and around its vector envs."""

from functools import partial

import gym
import numpy as np
import pytest
from gym.vector import AsyncVectorEnv, SyncVectorEnv
from gym.wrappers import RecordEpisodeStatistics, TransformReward

import rollout


class Arcade(gym.Env):
    """Three lives of four steps. A step pays 10 times its action."""

    observation_space = gym.spaces.Discrete(13)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 10.0 * action, self.time == 12, False, {}


class LifeLoss(gym.Wrapper):
    over = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.over else (self.time, {})

    def step(self, action):
        time, reward, self.over, _, info = self.env.step(action)
        return time, reward, time % 4 == 0, False, info


def arcade():
    return TransformReward(LifeLoss(RecordEpisodeStatistics(Arcade())), np.sign)


def always(action):
    return lambda batch: np.full(len(batch), action)


@pytest.mark.parametrize("host", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_envs_with_a_monitor_are_evaluated_by_whole_games(host):
    with rollout.Pool(lambda: host([arcade, Arcade, arcade]), 1) as pool:
        collector = rollout.Collector(pool, always(1))
        lives = collector.collect(steps=18).episodes
        collector.policy = always(2)
        games = collector.evaluate(3)  # its reset finds them in the middle of a game
    np.testing.assert_array_equal(lives.scores[lives.env_id == 2], [np.nan, np.nan, 120, np.nan])
    assert games.scores.tolist() == [240] * 3
    assert games.returns[games.env_id.argsort()].tolist() == [12, 240, 12]


def test_a_monitor_around_a_host_gives_scores():
    def make():
        return TransformReward(RecordEpisodeStatistics(SyncVectorEnv([Arcade] * 2)), np.sign)

    with rollout.Pool(make, num_workers=0) as pool:
        games = rollout.Collector(pool, always(1)).evaluate(4)
    assert (games.scores.tolist(), games.returns.tolist()) == ([120] * 4, [12] * 4)
