"""`state_dict` and `load_state_dict`, and `set_state` on envs that have none."""

import pickle
import random
import threading
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from tests.support.games import Scramble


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


def remembering(batch):
    """Its choice among the legal actions depends on all that its life has seen."""
    fields = batch.obs if isinstance(batch.obs, dict) else {"observation": batch.obs}
    obs = fields["observation"].reshape(len(batch), -1)
    seen = obs.sum(1) + (0 if batch.state is None else batch.state[0])
    masks = fields.get("action_mask", batch.infos.values("action_mask", [1, 1]))
    legal = zip(map(np.flatnonzero, masks), (997 * seen).astype(int), strict=True)
    action = [choices[number % len(choices)] for choices, number in legal]
    if obs.shape[1] == 11:  # Hopper
        action = np.tile(np.sin(seen)[:, None], 3)
    return rollout.Act(action, {"seen": seen}, [seen])


def connect_four():
    from pettingzoo.classic import connect_four_v3

    return connect_four_v3.env()


def by_side(env_id, agent):
    return agent


EXACT = {
    "global generators": (Dice, {}),
    "MuJoCo": ("Hopper-v5", {}),
    "host": (lambda: gymnasium.make_vec("CartPole-v1", 3), {}),
    "turns": (connect_four, {"roles": by_side}),
    "idle agents": (partial(Scramble, parts=(2,)), {"global_state": True}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", EXACT)
def test_episodes_under_way_go_on_exactly(kind, workers):
    env, options = EXACT[kind]
    policy = defaultdict(lambda: remembering, player_0=remembering, player_1=remembering)

    def opened(seed):
        pool = stack.enter_context(
            rollout.Pool(env, 3, num_workers=workers, seed=seed, ordered=True, **options)
        )
        return rollout.Collector(pool, policy if "roles" in options else remembering)

    with ExitStack() as stack:
        first, second = opened(0), opened(1)
        before = first.collect(steps=13)
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict(envs=True))))
        runs = [rollout.concat([before, each.collect(steps=30)]) for each in (first, second)]
    for role in runs[0] if "roles" in options else [None]:
        whole, resumed = (run if role is None else run[role] for run in runs)
        names = "obs action reward next_obs terminated t life step next_row extras global_state"
        for name in names.split():
            np.testing.assert_equal(getattr(resumed, name), getattr(whole, name), name)
        np.testing.assert_equal(resumed.episodes.returns, whole.episodes.returns)
        np.testing.assert_equal(resumed.bootstrap.state, whole.bootstrap.state)


class Locked(Dice):
    def __init__(self):
        self.lock = threading.Lock()


def pong():
    import ale_py

    return ale_py.AtariEnv("pong")


@pytest.mark.parametrize(("env", "name"), [(Locked, "lock"), (pong, "ALEInterface")])
def test_an_env_that_cannot_be_pickled_with_its_state_is_named(env, name):
    with rollout.Pool([env], num_workers=1) as pool:
        collector = rollout.Collector(pool, ones)
        with pytest.raises(rollout.EnvError, match=f"env 0.*cannot be pickled.*{name}"):
            collector.state_dict(envs=True)
        assert len(collector.collect(steps=2)) == 2


def test_saved_envs_need_a_pool_of_the_same():
    with rollout.Pool(Dice, 2, num_workers=0) as two, rollout.Pool(Dice, 1, num_workers=0) as one:
        state = rollout.Collector(two, ones).state_dict(envs=True)
        with pytest.raises(ValueError, match=r"saved envs \[0, 1\], found \[0\]"):
            rollout.Collector(one, ones).load_state_dict(state)
