"""Hosted vector envs that declare no autoreset mode, or come from other libraries."""

from functools import partial

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import rollout
from rollout.drivers.protocols import from_gym
from tests.drivers.test_hosted import assert_replays, cartpoles, random_policy


class Timer(gymnasium.Env):
    """Every episode takes `length` steps. Odd lengths terminate, and even ones are truncated."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length, pay=1.0, noise=0.0):
        self.length, self.pay, self.noise = length, pay, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([self.noise * self.np_random.random()]), {"time": 0}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.length % 2 == 1
        return (
            np.float32([self.time]),
            self.pay,
            ended and odd,
            ended and not odd,
            {"time": self.time},
        )


def timers(kind=Timer, **settings):
    return [partial(kind, length, **settings) for length in (2, 3)]


class Homemade:
    """Resets in the same step, and lists its infos. They have the last observation at `key`."""

    num_envs = 2
    single_observation_space, single_action_space = Timer.observation_space, Timer.action_space

    def __init__(self, key, one_done=False, **settings):
        self.envs, self.key, self.one_done = [make() for make in timers(**settings)], key, one_done

    def reset(self, seed=None):
        return np.stack([env.reset(seed=seed)[0] for env in self.envs]), [{"time": 0}] * 2

    def step(self, actions):
        observations, *outcome, infos = zip(*map(self.step_one, self.envs, actions), strict=True)
        return np.stack(observations), *map(np.array, outcome), list(infos)

    def step_one(self, env, action):
        observation, reward, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            info = {"final_info": info} if self.key == "final_obs" else info
            info[self.key], (observation, _) = observation, env.reset()
        if self.one_done:
            info["TimeLimit.truncated"] = truncated
            return observation, reward, terminated or truncated, info
        return observation, reward, terminated, truncated, info


def undeclared(mode, **settings):
    host = gymnasium.vector.SyncVectorEnv(timers(**settings), autoreset_mode=mode)
    host.metadata = {}
    return host


class GymTimer(Timer):
    observation_space = gym.spaces.Box(0, 9, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)


HOSTS = {
    "same step": partial(undeclared, "SameStep"),
    "next step": partial(undeclared, "NextStep", noise=0.5),
    "next step, unpaid": partial(undeclared, "NextStep", pay=0.0),
    "final_obs": partial(Homemade, "final_obs"),
    "final_observation": partial(Homemade, "final_observation"),
    "terminal_observation": partial(Homemade, "terminal_observation", one_done=True),
    "gym": lambda: gym.vector.SyncVectorEnv(timers(GymTimer)),
    "gym, wrapped": lambda: gym.Wrapper(gym.vector.SyncVectorEnv(timers(GymTimer))),
    "sb3": lambda: DummyVecEnv(timers()),
    "sb3, wrapped": lambda: VecMonitor(DummyVecEnv(timers())),
}


@pytest.mark.usefixtures("start_method")
def test_each_host_gives_right_transitions():
    with rollout.Pool(list(HOSTS.values()), num_workers=1) as pool:
        assert pool.observation_space == from_gym(GymTimer.observation_space)
        data = rollout.Collector(pool, random_policy(), info_keys={"time": -1}).collect(steps=12)
    for env_id, name in enumerate(np.repeat(list(HOSTS), 2)):
        own, length = data[data.env_id == env_id], 2 + env_id % 2
        episodes = 12 // (length + ("next step" in name))
        times = np.tile(np.arange(1, length + 1), episodes)
        assert own.obs[:, 0].astype(int).tolist() == (times - 1).tolist(), name
        assert own.next_obs[:, 0].tolist() == own.infos["time"].tolist() == times.tolist(), name
        assert own.terminated.tolist() == (times == 3).tolist(), name
        assert own.truncated.tolist() == ((times == 2) & (length == 2)).tolist(), name


@pytest.mark.parametrize("name", ["gym", "sb3, wrapped"])
def test_a_new_episode_has_the_info_of_its_reset(name):
    with rollout.Pool(HOSTS[name], num_workers=0) as pool:
        times = []
        for _ in range(4):
            times.append([info["time"] for info in pool.recv().infos])
            pool.send([0, 0])
    assert times == [[0, 0], [1, 1], [0, 2], [1, 0]]


@pytest.mark.parametrize(
    ("factory", "finding"),
    [
        (partial(Homemade, "unknown"), "ended on its first observation"),
        (partial(Homemade, "unknown", noise=0.5), "went on playing"),
        (partial(Homemade, "unknown", noise=0.5, pay=0.0), "do not show when it resets"),
        (partial(undeclared, "NextStep", noise=0.5, pay=0.0), "do not show when it resets"),
    ],
)
def test_a_host_whose_resets_cannot_be_placed_is_an_error(factory, finding):
    pool = rollout.Pool(factory, num_workers=0, seed=0)
    with pool, pytest.raises(rollout.EnvError, match=f"autoreset_mode.*{finding}"):
        rollout.Collector(pool, random_policy()).collect(steps=3)


def test_no_end_is_delivered_before_the_host_has_shown_when_it_resets():
    with rollout.Pool(partial(Homemade, "unknown", noise=0.5), num_workers=0) as pool:
        collector = rollout.Collector(pool, random_policy())
        data = collector.collect(steps=2)  # env 0 has ended, and shows its next episode's start
        assert data.next_obs[:, 0].tolist() == [1, 1, 2]
        with pytest.raises(rollout.EnvError, match="autoreset_mode"):
            collector.collect(steps=1)


def test_an_end_that_waited_for_that_comes_in_the_next_call():
    def collected(*calls):
        with rollout.Pool(HOSTS["next step"], num_workers=0, seed=0) as pool:
            collector = rollout.Collector(pool, lambda batch: batch.step % 2)
            return rollout.concat(collector.collect(steps=steps) for steps in calls)

    whole, joined = collected(7), collected(2, 5)
    for name in ("t", "env_id", "obs", "action", "next_obs", "truncated", "next_row"):
        np.testing.assert_array_equal(getattr(joined, name), getattr(whole, name), name)


def test_an_undeclared_cartpole_replays():
    def hushed():
        host = cartpoles()
        host.metadata = {}
        return host

    with rollout.Pool(hushed, num_workers=0, seed=[3]) as pool:
        data = rollout.Collector(pool, random_policy()).collect(steps=70)
    assert_replays(data, cartpoles, 3, [0, 1, 2, 3], 70)


def test_an_sb3_host_is_seeded_and_gets_nested_actions_by_env():
    class Keyed(Timer):
        action_space = spaces.Dict(pay=spaces.Discrete(9))

        def step(self, action):
            self.pay = action["pay"]
            return super().step(action)

    with rollout.Pool(lambda: DummyVecEnv(timers(Keyed, noise=1)), num_workers=0, seed=[5]) as pool:
        expected = [Timer(1, noise=1).reset(seed=seed)[0].tolist() for seed in (5, 6)]
        assert pool.recv().obs.tolist() == expected
        pool.send({"pay": [3, 8]})
        assert pool.recv().outcomes.reward.tolist() == [3, 8]


def test_a_host_may_not_give_what_would_become_infinite():
    class Huge(Homemade):
        def reset(self):
            return np.array([[0], [1e39]])

    pool = rollout.Pool(partial(Huge, "final_obs"), num_workers=0)
    with pool, pytest.raises(rollout.EnvError, match=r"found 1e\+39, which float32 cannot hold"):
        pool.recv()


def pooled_cartpoles(**settings):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=4, num_threads=1, **settings)


@pytest.mark.parametrize("wrap", [lambda host: host, gymnasium.vector.VectorWrapper])
def test_envpool_hosts_from_one_factory_play_the_games_of_their_own_seeds(wrap):
    def make():
        return wrap(pooled_cartpoles(seed=7, max_episode_steps=15))

    with rollout.Pool(make, 2, num_workers=1, seed=[10, 20]) as pool:
        data = rollout.Collector(pool, random_policy()).collect(steps=40)
    assert len(np.unique(data.obs[data.t == 0], axis=0)) == 8
    for seed, ids in ((10, [0, 1, 2, 3]), (20, [4, 5, 6, 7])):
        direct = partial(pooled_cartpoles, seed=seed, max_episode_steps=15)
        assert_replays(data, direct, None, ids, 40)


def test_an_envpool_that_steps_only_some_envs_is_refused():
    with pytest.raises(rollout.EnvError, match="found batch_size=2"):
        rollout.Pool(partial(pooled_cartpoles, batch_size=2), num_workers=0)
