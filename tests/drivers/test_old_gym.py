"""Envs of every generation of gym, against the same envs stepped directly."""

from contextlib import closing
from functools import partial

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout._codec.spaces import layout_of
from rollout._tree import take
from rollout.adapters.gymnasium import VectorEnv
from rollout.drivers.protocols import from_gym
from tests.support.helpers import sb3_envs


class Game:
    """It observes (episode, noise). Odd episodes end at step 2, and even ones are cut at 3."""

    observation_space = spaces.Box(0, 99, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    metadata = {"render.modes": ["human", "rgb_array"]}  # noqa: RUF012
    episode, bonus = 0, 0.0

    def begin(self):
        self.episode, self.time = self.episode + 1, 0
        return self.look()

    def look(self):
        return np.array([self.episode, self.np_random.random()])

    def play(self, action):
        assert action.shape == (2,)
        self.time += 1
        reward = float(action[0] - action[1]) + self.bonus
        return self.look(), reward, self.time == 2 and self.episode % 2 == 1, self.time == 3

    def step(self, action):
        observation, reward, terminated, truncated = self.play(action)
        info = {"TimeLimit.truncated": True} if truncated else {}
        return observation, reward, terminated or truncated, info

    def render(self, mode="human"):
        return np.full((2, 2, 3), self.episode, np.uint8) if mode == "rgb_array" else None


class Plain(Game):
    """No base class, and Gymnasium's spaces."""

    def seed(self, seed=None):
        self.np_random = np.random.default_rng(seed)

    def reset(self):
        return self.begin()


class V21(Plain, gym.Env):
    observation_space = gym.spaces.Box(0, 99, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)


class AnyKeywords(V21):
    def reset(self, **kwargs):
        return super().reset(**kwargs)


class NoSeedMethod(Game, gymnasium.Env):
    def reset(self):
        return self.begin()


class V23(V21):
    def reset(self, *, seed=None, return_info=False, options=None):
        gym.Env.reset(self, seed=seed)
        return (self.begin(), {"began": True}) if return_info else self.begin()


class V26(V21):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return self.begin(), {}

    def step(self, action):
        return *self.play(action), {}


class Halfway(V26):
    def reset(self):
        return self.begin(), {}


class Copying(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs).copy()


def registered():
    env = V21()
    env.spec = gym.envs.registration.EnvSpec("Game-v0", V21)
    return env


KINDS = {
    **{k.__name__: k for k in (Plain, V21, AnyKeywords, NoSeedMethod, V23, V26, Halfway)},
    "registered": registered,
    "wrapped V21": lambda: Copying(gym.Wrapper(V21())),
    "wrapped V23": lambda: Copying(V23()),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
ACTION = np.float32([0.75, 0.25])


def direct(seed, steps):
    """Rows of (observation, reward, terminated, truncated, next observation)."""
    game, rows = Plain(), []
    game.seed(seed)
    observation = game.begin()
    for _ in range(steps):
        after, *outcome = game.play(ACTION)
        rows.append((observation.tolist(), *outcome, after.tolist()))
        observation = game.begin() if any(outcome[1:]) else after
    return rows


@pytest.mark.usefixtures("start_method")
def test_every_kind_gives_a_pool_its_own_transitions():
    seeds = list(range(len(KINDS)))
    with rollout.Pool(list(KINDS.values()), num_workers=2, seed=seeds) as pool:
        assert (pool.observation_space, pool.action_space) == (
            Game.observation_space,
            Game.action_space,
        )
        data = rollout.Collector(pool, lambda b: np.tile(ACTION, (len(b), 1))).collect(steps=9)
        assert [frame[0, 0, 0] for frame in pool.render()] == [4] * len(seeds)
    for seed, name in enumerate(KINDS):
        own = data[data.env_id == seed]
        columns = own.obs, own.reward, own.terminated, own.truncated, own.next_obs
        assert list(zip(*(c.tolist() for c in columns), strict=True)) == direct(seed, 9), name


@every_kind
def test_the_gymnasium_drop_in_runs_it(make):
    with closing(VectorEnv([make] * 2, autoreset_mode="SameStep", num_workers=0)) as envs:
        assert envs.single_action_space == Game.action_space
        assert envs.observation_space.shape == (2, 2)
        observations, _ = envs.reset(seed=4)
        for expected in direct(5, 9):
            after, *outcome, infos = envs.step(np.stack([ACTION] * 2))
            last = infos.get("final_obs", after)[1].tolist()
            assert (observations[1].tolist(), *(each[1] for each in outcome), last) == expected
            observations = after


@every_kind
def test_the_sb3_drop_in_runs_it(make):
    with closing(sb3_envs([make] * 2, num_workers=0)) as envs:
        assert envs.action_space == Game.action_space
        envs.seed(4)
        observations = envs.reset()
        for expected in direct(5, 9):
            after, rewards, dones, (_, info) = envs.step(np.stack([ACTION] * 2))
            cut, last = info["TimeLimit.truncated"], info.get("terminal_observation", after[1])
            found = observations[1].tolist(), rewards[1], dones[1] and not cut, cut, last.tolist()
            assert found == expected
            observations = after


def test_the_gymnasium_drop_in_reaches_through_gym_wrappers():
    with closing(VectorEnv([KINDS["wrapped V21"]] * 2)) as envs:
        envs.reset(seed=0)
        envs.set_attr("bonus", [1.0, 2.0])
        assert envs.get_attr("bonus") == (1.0, 2.0)
        assert envs.step(np.zeros((2, 2)))[1].tolist() == [1.0, 2.0]
        assert (envs.render_mode, envs.metadata["render_modes"][1]) == ("rgb_array",) * 2
        assert np.shape(envs.render()) == (2, 2, 2, 3)
        assert envs.call("render", mode="human") == (None, None)
        with pytest.raises(AttributeError, match="absent"):
            envs.get_attr("absent")


def test_the_sb3_drop_in_reaches_through_gym_wrappers():
    with closing(sb3_envs([KINDS["wrapped V21"]] * 2)) as envs:
        envs.env_method("seed", 7)
        assert envs.reset().tolist() == [direct(7, 1)[0][0]] * 2
        assert envs.get_attr("action_space", 0) == [Game.action_space]
        assert envs.env_is_wrapped(Copying) == [True, True]
        assert np.shape(envs.get_images()) == (2, 2, 2, 3)


def test_the_info_of_a_reset_is_asked_for():
    with rollout.Pool(lambda: gym.Wrapper(V23()), num_workers=0) as pool:
        assert list(pool.recv().infos) == [{"began": True}]


@pytest.mark.parametrize("make", [V21, registered])
def test_options_that_an_env_cannot_take_are_an_error(make):
    with rollout.Pool(make, num_workers=0) as pool:
        pool.recv()
        with pytest.raises(rollout.EnvError, match="takes none, found {'level': 2}"):  # noqa: RUF043
            pool.reset(options={"level": 2})
            pool.recv()


def test_a_reward_that_float32_cannot_hold_is_an_error_for_sb3():
    with closing(sb3_envs([V26], num_workers=0)) as envs:
        envs.reset()
        envs.set_attr("bonus", 1e39)
        with pytest.raises(ValueError, match="reward: expected a number that float32 can hold"):
            envs.step(ACTION[None])


def spaces_of(module):
    box, keyed = module.Box(0, 9, (2,), np.uint8), module.Dict(a=module.Discrete(3))
    return [
        module.Discrete(3, start=-1),
        module.Box(0, 1, ()),
        module.MultiDiscrete([[2, 5], [3, 4]]),
        module.MultiBinary([2, 3]),
        module.Text(4, min_length=2, charset="abc"),
        module.Sequence(box),
        module.Graph(module.Box(0, 1, (2,)), module.Discrete(3)),
        keyed,
        module.Tuple([box, box]),
        module.Tuple([keyed, keyed]),
        module.Dict(z=module.Tuple([box, module.Text(2)]), y=keyed),
    ]


class Still(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self):
        return self.observation

    def step(self, action):
        return self.observation, action, None, {}


@pytest.mark.parametrize(
    ("old", "new"), list(zip(spaces_of(gym.spaces), spaces_of(spaces), strict=True))
)
def test_each_space_of_gym_becomes_that_of_gymnasium(old, new):
    old.seed(0)
    observation = old.sample()
    with rollout.Pool(partial(Still, old, observation), num_workers=0) as pool:
        assert pool.observation_space == new
        data = rollout.Collector(pool, lambda batch: [1]).collect(steps=1)
    [found] = layout_of(new).unstack(data.obs, 1)
    assert (found in new, data.reward.tolist()) == (True, [1])
    np.testing.assert_equal(found, observation)


def test_a_space_of_ones_own_may_be_part_of_another():
    class Colours(gym.Space):
        def sample(self):
            return "red"

    space = gym.spaces.Dict(colour=Colours())
    with rollout.Pool(partial(Still, space, space.sample()), 2, num_workers=2) as pool:
        assert take(pool.recv().obs, 0) == pool.observation_space.sample() == {"colour": "red"}


def test_bounds_that_gym_lets_be_reversed_are_put_in_order():
    assert from_gym(gym.spaces.Box(1, -1, (2,))) == spaces.Box(-1, 1, (2,))
