"""`state_dict` and `load_state_dict`, and `set_state` on envs that have none."""

import pickle
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollout


class Dice(gymnasium.Env):
    """It shows a draw of its own generator, of both global ones, and its level."""

    observation_space = spaces.Box(0, 99, (4,), np.float64)
    action_space = spaces.Discrete(2)
    level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), float(action), self.np_random.random() < 0.2, False, {}

    def look(self):
        return np.array([self.np_random.random(), random.random(), np.random.rand(), self.level])

    def promote(self, by):
        self.level += by


def ones(batch):
    return np.ones(len(batch), int)


def stretch(state=None, envs=4, workers=2, before=lambda pool: None):
    """One process's share of a run."""
    with rollout.Pool(Dice, envs, num_workers=workers, seed=0, ordered=True) as pool:
        before(pool)
        collector = rollout.Collector(pool, ones)
        if state is not None:
            collector.load_state_dict(pickle.loads(state))
        data = collector.collect(steps=20)
        return data, pickle.dumps(collector.state_dict()), pool.stats()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_replays_nothing_and_counts_on(workers, start_method):
    first, state, stats = stretch(workers=workers)
    second, later, more = stretch(state, workers=workers)
    third, _, _ = stretch(later, envs=6, workers=workers)
    parts = first, second, third
    draws = np.concatenate([data.obs[:, :3] for data in parts])
    assert len(np.unique(draws)) == draws.size
    lives = [set(data.life.tolist()) for data in parts]
    assert len(set.union(*lives)) == sum(map(len, lives))
    assert second.step[:4].tolist() == [0] * 4
    assert more["rows"] == 2 * stats["rows"] > 0
    np.testing.assert_array_equal(stretch(state, workers=workers)[0].obs, second.obs)


def test_loading_into_the_same_pool_replays_nothing():
    with rollout.Pool(Dice, 2, num_workers=1, seed=0) as pool:
        collector = rollout.Collector(pool, ones)
        state, parts = collector.state_dict(), []
        for _ in range(3):
            parts.append(collector.collect(steps=5))
            collector.load_state_dict(state)
    joined = rollout.concat(parts)
    assert len(np.unique(joined.obs[:, 0])) == len(joined) == 30


def test_kept_calls_come_back_once_and_reach_new_envs():
    def at_the_start(pool):
        pool.call("promote", 1, keep=True)

    def curriculum(pool):
        at_the_start(pool)
        pool.call("promote", 10, keep=True)
        pool.set_attr("level", 50, env_ids=[1])

    _, state, _ = stretch(envs=2, before=curriculum)
    data, state, _ = stretch(state, envs=3, before=at_the_start)
    assert data.obs[:3, 3].tolist() == [11, 50, 11]
    with rollout.Pool(Dice, 2, num_workers=1) as pool:
        rollout.Collector(pool, ones).load_state_dict(pickle.loads(state))
        pool.add_workers(1)
        assert pool.get_attr("level") == [11, 50, 11]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda s: {"model": s}, r"found \['model'\]"), (lambda s: s | {"version": 9}, "found 9")],
)
def test_another_state_is_refused(change, message):
    with rollout.Pool(Dice, 1, num_workers=0) as pool:
        collector = rollout.Collector(pool, ones)
        with pytest.raises(ValueError, match=message):
            collector.load_state_dict(change(collector.state_dict()))
        assert len(collector.collect(steps=2)) == 2


class TwoArrays(Dice):
    def set_state(self, positions, velocities):
        raise AssertionError


@pytest.mark.parametrize(("env", "message"), [(Dice, "set_state"), (TwoArrays, "velocities")])
def test_set_state_on_an_env_without_it_leaves_the_pool_usable(env, message):
    with rollout.Pool(env, 2, num_workers=1) as pool:
        collector = rollout.Collector(pool, ones)
        first = collector.collect(steps=1)
        with pytest.raises(rollout.EnvError, match=message):
            pool.set_state(0, "anything")
        assert len(rollout.concat([first, collector.collect(steps=3)])) == 8
