"""True scores under wrappers that clip rewards or end an episode at each lost life."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import (
    ClipReward,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
    vector,
)

import rollout
from rollout._data.batch import Infos
from rollout.cli.inspect import inspect
from rollout.dataset import Writer


class Arcade(gymnasium.Env):
    """Three lives of four steps. A step pays 10 times its action."""

    observation_space = spaces.Box(0, 12, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 10.0 * action, self.time == 12, False, {}


class LifeLoss(gymnasium.Wrapper):
    """As Atari's usual wrapper: only a reset after the game's end reaches the game."""

    over = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.over else (self.obs, {})

    def step(self, action):
        self.obs, reward, self.over, truncated, info = self.env.step(action)
        self.over |= truncated
        return self.obs, reward, self.unwrapped.time % 4 == 0, truncated, info


def arcade(monitor=RecordEpisodeStatistics):
    return ClipReward(LifeLoss(monitor(Arcade())), -1, 1)


def sb3_monitor(env):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(env)


def always(action):
    return lambda batch: np.full(len(batch), action)


@pytest.mark.parametrize(
    "monitor",
    [
        RecordEpisodeStatistics,
        partial(RecordEpisodeStatistics, stats_key="game"),
        pytest.param(sb3_monitor, marks=pytest.mark.late),
    ],
)
def test_only_a_games_last_life_has_its_score(monitor):
    with rollout.Pool(partial(arcade, monitor), 2, num_workers=1) as pool:
        collector = rollout.Collector(pool, always(1))
        first, second = collector.collect(steps=5), collector.collect(steps=13)
        collector.policy = always(2)
        games = collector.evaluate(3)  # its reset finds each env in the middle of a game
    np.testing.assert_array_equal(first.episodes.scores, [np.nan] * 2)
    np.testing.assert_array_equal(second.episodes.scores[::2], [np.nan, 120, np.nan])
    assert second.episodes.returns.tolist() == [4] * 6
    assert games.scores.tolist() == [240] * 3
    assert games.returns.tolist() == games.lengths.tolist() == [12] * 3


def sb3_host(name, env_fns, **keywords):
    from stable_baselines3.common import vec_env

    return getattr(vec_env, name)(env_fns, **keywords)


def undeclared_host(env_fns):
    host = SyncVectorEnv(env_fns)
    host.metadata = {}
    return host


def late(*values):
    return pytest.param(*values, marks=pytest.mark.late)


same_step = partial(SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP)
forked = partial(AsyncVectorEnv, context="fork")
sb3_forked = partial(sb3_host, "SubprocVecEnv", start_method="fork")


@pytest.mark.parametrize("steps_before", [0, 6])
@pytest.mark.parametrize(
    ("host", "monitor"),
    [
        (SyncVectorEnv, RecordEpisodeStatistics),
        (same_step, RecordEpisodeStatistics),
        (undeclared_host, RecordEpisodeStatistics),
        (forked, RecordEpisodeStatistics),
        late(partial(sb3_host, "DummyVecEnv"), sb3_monitor),
        late(sb3_forked, sb3_monitor),
    ],
)
def test_a_host_s_envs_are_evaluated_by_whole_games(host, monitor, steps_before):
    monitor(Arcade())  # so that the worker has its imports
    with rollout.Pool(lambda: host([partial(arcade, monitor)] * 2), 1) as pool:
        collector = rollout.Collector(pool, always(1))
        if steps_before:
            collector.collect(steps=steps_before)
        collector.policy = always(2)
        games = collector.evaluate(3)
        lives = collector.collect(steps=30).episodes
    assert games.env_id.tolist() == [0, 1, 0]
    assert games.scores.tolist() == [240] * 3
    assert games.returns.tolist() == games.lengths.tolist() == [12] * 3
    assert sorted(np.nan_to_num(lives.scores[lives.env_id == 1][:6])) == [0] * 4 + [240] * 2


def test_each_of_a_host_s_envs_has_its_own_monitor_or_none():
    with rollout.Pool(lambda: same_step([Arcade, arcade, Arcade]), num_workers=0) as pool:
        games = rollout.Collector(pool, always(1)).evaluate(3)
    assert (games.scores.tolist(), games.returns.tolist()) == ([120] * 3, [120, 12, 120])


@pytest.mark.parametrize("host", [SyncVectorEnv, same_step])
def test_a_monitor_around_a_host_gives_scores(host):
    def make():
        return vector.ClipReward(vector.RecordEpisodeStatistics(host([Arcade] * 2)), -1, 1)

    with rollout.Pool(make, num_workers=0) as pool:
        games = rollout.Collector(pool, always(1)).evaluate(4)
    assert (games.scores.tolist(), games.returns.tolist()) == ([120] * 4, [12] * 4)


@pytest.mark.parametrize("make", [arcade, lambda: same_step([arcade])])
def test_a_resumed_game_is_still_one_that_began_earlier(make):
    with rollout.Pool(make, num_workers=0) as one, rollout.Pool(make, num_workers=0) as other:
        first, second = rollout.Collector(one, always(1)), rollout.Collector(other, always(2))
        first.collect(steps=5)
        second.load_state_dict(first.state_dict(envs=True))
        assert second.evaluate(1).scores.tolist() == [240]


def test_an_evaluation_ends_although_each_reset_builds_a_new_monitor():
    class Rebuilt(gymnasium.Wrapper):
        def reset(self, **keywords):
            self.env = RecordEpisodeStatistics(Arcade())
            return self.env.reset(**keywords)

    with rollout.Pool(lambda: Rebuilt(RecordEpisodeStatistics(Arcade())), num_workers=0) as pool:
        assert rollout.Collector(pool, always(1)).evaluate(2).scores.tolist() == [120] * 2


def test_scores_are_raw_under_normalising_and_returns_without_a_monitor():
    envs = [lambda: NormalizeReward(RecordEpisodeStatistics(Arcade())), lambda: LifeLoss(Arcade())]
    with rollout.Pool(envs, num_workers=0) as pool:
        episodes = rollout.Collector(pool, always(1)).evaluate(2)
    assert episodes.scores.tolist() == [120, 40]
    assert episodes.returns[0] != 120


def test_an_evaluation_ends_although_the_monitor_never_reports():
    with rollout.Pool(lambda: TimeLimit(RecordEpisodeStatistics(Arcade()), 5), 1) as pool:
        episodes = rollout.Collector(pool, always(1)).evaluate(2)
    assert np.isnan(episodes.scores).all()
    assert episodes.returns.tolist() == [50, 50]


def test_each_episode_names_its_last_row_in_every_form_of_a_rollout():
    with rollout.Pool("CartPole-v1", 5, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, always(1))
        first, second = collector.collect(steps=25), collector.collect(total=90)
    shuffled = first[np.random.default_rng(0).permutation(len(first))[:100]]
    for data in first, shuffled, rollout.concat([first, second]), pickle.loads(pickle.dumps(first)):
        assert data.episodes.row.tolist() == np.flatnonzero(data.terminated).tolist()
        assert data.life[data.episodes.row].tolist() == data.episodes.life.tolist()


def test_reports_count_games(tmp_path, capsys):
    with rollout.Pool(arcade, 1, num_workers=0) as pool, Writer(tmp_path / "data") as writer:
        collector = rollout.Collector(pool, always(1))
        for steps in (5, 23):
            writer.write(collector.collect(steps=steps), pool.observation_space, pool.action_space)
    inspect(tmp_path / "data", plot=tmp_path / "games.svg")
    printed = " ".join(capsys.readouterr().out.split())
    assert "episodes 2 (2 terminated, 0 truncated) return mean 120" in printed
    assert "length mean 12," in printed


def test_an_info_key_may_be_a_path():
    infos = Infos.of([{"a.b": 1, "a": {"b": 9}}, {"a": {"b": 2}}, {"a": 7}, {}])
    assert infos.column("a.b", 0).tolist() == [1, 2, 0, 0]
    assert Infos.of([{"a": {"b.c": {"d": 3}}}]).column("a.b.c.d").tolist() == [3]
    with pytest.raises(KeyError, match=r"row 2 has no 'a\.b'"):
        infos.column("a.b")
    with rollout.Pool(arcade, 1, num_workers=0) as pool:
        data = rollout.Collector(pool, always(1), info_keys={"episode.r": 0}).collect(steps=12)
    assert data.infos["episode.r"].tolist() == [0] * 11 + [120]
