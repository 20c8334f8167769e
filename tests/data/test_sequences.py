"""Whatever a caller does with its rollouts, in any order, each row equals a serial loop's."""

import pickle
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from tests.support.rollouts import store

ENVS = 3


class Walk(gym.Env):
    """A random walk that keeps a log of its resets' seeds, for the oracle to replay."""

    action_space = spaces.Discrete(3)

    def __init__(self, width, drift):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))
        self.drift, self.calls = drift, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls.append(("reset", seed))
        self.at = self.np_random.random(self.observation_space.shape, np.float32)
        return self.at, {}

    def step(self, action):
        self.calls.append(("step", int(action)))
        self.at = self.at + np.float32(self.drift + action + self.np_random.random())
        terminated, truncated = self.np_random.random(2) < 0.1
        return self.at, float(self.at[0]), terminated, truncated, {"mark": float(self.at[-1])}


class Row(NamedTuple):
    life: tuple  # pool, env, how many resets the env has had
    step: int
    obs: np.ndarray
    action: int
    reward: float
    terminated: bool
    truncated: bool
    next_obs: np.ndarray
    returns: float


def replayed(env, calls, name):
    rows, resets = [], 0
    for method, argument in calls:
        if method == "reset":
            obs, step, returns, resets = env.reset(seed=argument)[0], 0, 0.0, resets + 1
        else:
            next_obs, reward, *flags, _ = env.step(argument)
            returns += reward
            rows.append(
                Row((*name, resets), step, obs, argument, reward, *flags, next_obs, returns)
            )
            obs, step = next_obs, step + 1
    return rows


def policy(batch):
    state = np.zeros(len(batch)) if batch.state is None else batch.state[0]
    return rollout.Act((batch.step + batch.env_id) % 3, state=[state + 1])


class Session:
    """Holds rollouts. Two extras say which of the oracle's rows each row is, and its edits."""

    def __init__(self, seed, stack):
        self.rng = np.random.default_rng(seed)
        width = [2, 2048][seed % 2]  # the second is large enough to be mapped
        self.makers = [partial(Walk, width, drift) for drift in (0, 10)]
        pools = [
            rollout.Pool(make, ENVS, num_workers=seed % 5 // 4, seed=0) for make in self.makers
        ]
        self.collectors = [
            rollout.Collector(stack.enter_context(pool), policy, info_keys=["mark"])
            for pool in pools
        ]
        self.truth, self.held, self.starts = [], [], set()

    def pick(self):
        return self.held[self.rng.integers(len(self.held))]

    def collect(self):
        number = int(self.rng.integers(2))
        collector, size = self.collectors[number], int(self.rng.integers(1, 9))
        data = collector.collect(**{str(self.rng.choice(["steps", "total"])): size})
        ids = np.empty(len(data), int)
        for env, calls in enumerate(collector.pool.get_attr("calls")):
            mine, rows = data.env_id == env, replayed(self.makers[number](), calls, (number, env))
            ids[mine] = len(self.truth) + np.arange(mine.sum())
            self.truth += rows[len(rows) - mine.sum() :]
        for obs in data.obs[data.step == 0]:
            assert (number, obs.tobytes()) not in self.starts
            self.starts.add((number, obs.tobytes()))
        data.extras = {"id": ids, "scale": np.ones(len(data), np.float32)}
        assert data.bootstrap.state[0].tolist() == data.bootstrap.step.tolist()
        self.held.append(data)

    def evaluate(self):
        number, seed = int(self.rng.integers(2)), [None, [5, 6, 7]][self.rng.integers(2)]
        episodes = self.collectors[number].evaluate(ENVS, seed)
        for env, calls in enumerate(self.collectors[number].pool.get_attr("calls")):
            last = replayed(self.makers[number](), calls, ())[-1]
            assert (episodes.returns[env], episodes.lengths[env]) == (last.returns, last.step + 1)

    def select(self):
        data, rng = self.pick(), self.rng
        start = rng.integers(len(data) + 1)
        choices = slice(start), slice(start, None), rng.random(len(data)) < 0.7
        rows = [*choices, rng.permutation(len(data))[start:]][rng.integers(4)]
        self.held.append(data[rows])
        assert self.held[-1].extras["id"].tolist() == data.extras["id"][rows].tolist()

    def edit(self):
        data = self.pick()
        scale = np.float32(self.rng.choice([1, 2], len(data)))
        if self.rng.integers(2):
            data.obs *= scale[:, None]
        else:
            data.obs = data.obs * scale[:, None]
        data.reward *= scale
        data.extras["scale"] *= scale

    def distinct_parts(self):
        parts, seen = [], []
        for _ in range(self.rng.integers(1, 5)):
            data = self.pick()
            again = np.isin(data.extras["id"], seen)
            parts.append(data[~again] if again.any() else data)
            seen += parts[-1].extras["id"].tolist()
        return parts, sorted(seen)

    def concat(self):
        parts, ids = self.distinct_parts()
        self.held.append(rollout.concat(parts))
        assert sorted(self.held[-1].extras["id"]) == ids

    def write_and_load(self):
        parts, ids = self.distinct_parts()
        with tempfile.TemporaryDirectory() as folder:
            store(folder, parts)
            dataset = rollout.load(folder)
            lives = list(dataset.episodes(partial=True))
            self.held += dataset
        assert sorted(i for life in lives for i in life.extras["id"]) == ids
        for life in lives:
            assert len({self.truth[i].life for i in life.extras["id"]}) == 1
            self.check(life)

    def pickle(self):
        self.held.append(pickle.loads(pickle.dumps(self.pick())))

    def drop(self):
        if len(self.held) > 1:
            self.held.pop(self.rng.integers(len(self.held)))

    def check(self, data):
        """It takes `next_obs` from a selection, so that the rollout's own is not built early."""
        rows = [self.truth[i] for i in data.extras["id"]]
        place = {(row.life, row.step): at for at, row in enumerate(rows)}
        next_obs = data[:].next_obs
        for at, (row, scale) in enumerate(zip(rows, data.extras["scale"], strict=True)):
            assert (data.obs[at] == row.obs * scale).all()
            assert (next_obs[at] == row.next_obs).all()
            assert (data.step[at], data.action[at]) == (row.step, row.action)
            assert data.reward[at] == row.reward * float(scale)
            assert (data.terminated[at], data.truncated[at]) == (row.terminated, row.truncated)
            assert data.next_row[at] == place.get((row.life, row.step + 1), -1)
        finals = [row.returns for row in rows if row.terminated or row.truncated]
        assert data.episodes.returns.tolist() == finals
        going_on = [r for r in rows if not (r.terminated or (r.life, r.step + 1) in place)]
        bootstrap = data.bootstrap
        assert bootstrap.obs.tolist() == [row.next_obs.tolist() for row in going_on]
        assert bootstrap.infos.values("mark") == [row.next_obs[-1] for row in going_on]
        if not data.tails.state_lost.any() and going_on:
            assert bootstrap.state[0].tolist() == [row.step + 1 for row in going_on]


@pytest.mark.parametrize("seed", range(12))
def test_random_sequences_match_a_serial_loop(seed):
    steps = [
        "collect",
        "collect",
        "evaluate",
        "select",
        "select",
        "edit",
        "concat",
        "write_and_load",
        "pickle",
        "drop",
    ]
    with ExitStack() as stack:
        session = Session(seed, stack)
        session.collect()
        for step in session.rng.choice(steps, 40):
            getattr(session, step)()
            session.check(session.pick())
    for data in session.held:
        session.check(data)
        assert data.next_obs.tobytes() == data[:].next_obs.tobytes()
