import gym
import gymnasium
import numpy as np
import pytest

import rollout
from rollout.drivers import driver_for
from rollout.drivers.gymnasium import GymnasiumDriver
from tests.support.adapter_envs import Teams
from tests.support.agents import Lineup, plain


def test_every_agent_gets_the_one_info():
    with rollout.Pool(Lineup, 1) as pool:
        pool.recv()
        pool.send([1, 2])
        batch = pool.recv()
    assert batch.agent_ids == [0, 1]
    assert list(batch.infos) == [{"steps": 1}] * 2


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("form", [np.array, plain])
def test_a_bare_observation_is_told_from_a_list_by_its_rank(form, size):
    class Reshaped(Lineup):
        def look(self):
            return form(super().look())

    with rollout.Pool(lambda: Reshaped([size]), 1, num_workers=0) as pool:
        assert pool.recv().obs.shape == (size, 2)


def test_a_missing_reward_is_an_error():
    class Stingy(Lineup):
        def step(self, actions):
            return self.look(), 1.0, False, {}

    with rollout.Pool(Stingy, 1) as pool:
        pool.send([0] * len(pool.recv()))
        with pytest.raises(rollout.EnvError, match="for each of 2 agents, found 2 and 1"):
            pool.recv()


class AnyArguments(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **kwargs):
        return 0, {}


class Modernised(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.env = Lineup([1])

    def reset(self, *, seed=None, options=None):
        return 0, {}


@pytest.mark.parametrize(
    "make_env", [lambda: gymnasium.make("CartPole-v1"), AnyArguments, Modernised]
)
def test_gymnasium_envs_are_not_taken_for_matches(make_env):
    assert type(driver_for(make_env())) is GymnasiumDriver


def test_a_match_that_fields_one_agent_keeps_its_axis_of_agents():
    class Match(Teams, gym.Env):
        pass

    with rollout.Pool(lambda: gym.Wrapper(Match([1])), num_workers=0) as pool:
        pool.recv()
        pool.send([[0.5, 0]])
        assert pool.recv().outcomes.reward.tolist() == [0.5]


def test_a_match_without_marks_is_known_by_its_first_observation():
    with rollout.Pool(lambda: Teams([2, 1, 3], declared=False), num_workers=0) as pool:
        data = rollout.Collector(pool, lambda batch: batch.obs).collect(steps=9)
    assert data.reward.tolist() == [1, 2] * 3 + [1] * 3 + [1, 2, 3] * 3


def test_a_list_from_what_seemed_one_agent_names_the_way_out():
    with rollout.Pool(lambda: Teams([1, 2], declared=False), num_workers=0) as pool:
        pool.recv()
        with pytest.raises(rollout.EnvError, match=r"found 2 of them.*ListsDriver\(env\)"):
            pool.reset()
            pool.recv()


def test_a_stray_axis_does_not_make_a_match():
    class Stray(Teams):
        def observe(self):
            return super().observe()[None]

    with (
        pytest.raises(rollout.EnvError, match=r"found float32 of shape \(1, 2\)"),
        rollout.Pool(lambda: Stray([1], declared=False), num_workers=0) as pool,
    ):
        pool.recv()
