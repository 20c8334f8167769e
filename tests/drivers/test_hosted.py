"""Gymnasium vector envs, hosted whole in workers, against the same envs stepped directly."""

import os
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from rollout._tree import map_leaves, take

MODES = ["NextStep", "SameStep"]


class Countdown(gymnasium.Env):
    """Its episodes have these lengths in turn. Odd ones terminate, and even ones are truncated."""

    observation_space = spaces.Dict(
        clock=spaces.Box(0, 999, (2,), np.int64), last=spaces.Discrete(2)
    )
    action_space = spaces.Discrete(2)

    def __init__(self, lengths, marker=None):
        self.lengths, self.marker, self.episode = lengths, marker, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(0), {"began": self.episode}

    def step(self, action):
        self.time += 1
        if self.marker and self.time == 3 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        length = self.lengths[self.episode % len(self.lengths)]
        ended, odd = self.time == length, length % 2 == 1
        info = {"time": self.time, "metrics": {"steps": 1}} | ({"pushed": True} if action else {})
        return self.observe(action), self.time + action / 2, ended and odd, ended and not odd, info

    def observe(self, action):
        return {"clock": np.array([self.episode, self.time]), "last": action}


def countdowns(mode, *schedules, marker=None):
    return SyncVectorEnv([partial(Countdown, s, marker) for s in schedules], autoreset_mode=mode)


def cartpoles(size=4, **settings):
    return gymnasium.make_vec("CartPole-v1", size, "vector_entry_point", **settings)


def synced(mode):
    return gymnasium.make_vec("CartPole-v1", 4, "sync", vector_kwargs={"autoreset_mode": mode})


def breakout(mode, **settings):
    import ale_py

    settings = {"episodic_life": True, "max_num_frames_per_episode": 200} | settings
    return ale_py.AtariVectorEnv("breakout", 2, num_threads=2, autoreset_mode=mode, **settings)


def plain(tree):
    return map_leaves(lambda leaf: (np.shape(leaf), np.asarray(leaf).tobytes()), tree)


def row_of(table, row, *columns):
    return tuple(plain(take(getattr(table, name), row)) for name in columns)


def direct(host, seed, actions):
    """For each step of `host`, its transitions by env."""
    same_step = host.metadata["autoreset_mode"].value == "SameStep"
    obs, _ = host.reset(seed=seed)
    filler = np.zeros(host.num_envs, bool)
    for chosen in actions:
        after, reward, terminated, truncated, info = host.step(chosen)
        ended = terminated | truncated
        yield {
            env: plain(
                (
                    take(obs, env),
                    np.float64(reward[env]),
                    terminated[env],
                    truncated[env],
                    info["final_obs"][env] if same_step and ended[env] else take(after, env),
                )
            )
            for env in np.flatnonzero(~filler).tolist()
        }
        obs, filler = after, ended & (not same_step)
    host.close()


def assert_replays(data, factory, seed, ids, steps):
    actions = np.zeros((steps + 1, len(ids)), np.int64)
    found = [{} for _ in actions]
    for row in np.flatnonzero(np.isin(data.env_id, ids)):
        t, env = data.t[row], data.env_id[row] - ids[0]
        actions[t, env] = data.action[row]
        found[t][env] = row_of(data, row, "obs", "reward", "terminated", "truncated", "next_obs")
    assert found[:steps] == list(direct(factory(), seed, actions[:steps]))
    assert not found[steps]


def random_policy(choices=2):
    rng = np.random.default_rng(0)
    return lambda batch: rng.integers(choices, size=len(batch))


HOSTS = {
    "cartpole": cartpoles,
    "cartpole-all-at-once": partial(cartpoles, max_episode_steps=4),
    **{f"sync-{mode}": partial(synced, mode) for mode in MODES},
    **{f"all-at-once-{mode}": partial(countdowns, mode, [3, 2], [3, 2]) for mode in MODES},
    **{f"atari-{mode}": partial(breakout, mode) for mode in MODES},
}


@pytest.mark.parametrize("name", HOSTS)
def test_the_collector_matches_the_host_stepped_directly(name):
    with rollout.Pool(HOSTS[name], 2, seed=[10, 20]) as pool:
        data = rollout.Collector(pool, random_policy(pool.action_space.n)).collect(steps=70)
        shares = np.split(np.array(pool.env_ids), 2)
    assert len(data.episodes) >= pool.num_envs
    for seed, ids in zip([10, 20], shares, strict=True):
        assert_replays(data, HOSTS[name], seed, ids, 70)


@pytest.mark.parametrize("name", [name for name in HOSTS if "all-at-once" not in name])
def test_the_pool_matches_the_host_stepped_directly(name):
    with rollout.Pool(HOSTS[name], 1, seed=[5]) as pool:
        actions = np.random.default_rng(0).integers(2, size=(60, pool.num_envs))
        batch, ends = pool.recv(), 0
        for chosen, expected in zip(actions, direct(HOSTS[name](), 5, actions), strict=True):
            if not expected:  # the pool takes a step that is filler for all envs by itself
                continue
            pool.send(chosen[batch.env_id])
            before, batch = batch, pool.recv()
            assert batch.outcomes.env_id.tolist() == before.env_id.tolist()
            columns = "reward", "terminated", "truncated", "next_obs"
            found = {
                env: row_of(before, row, "obs") + row_of(batch.outcomes, row, *columns)
                for row, env in enumerate(before.env_id.tolist())
            }
            assert found == expected
            ends += batch.outcomes.episode_over.sum()
    assert ends


@settings(max_examples=60)
@given(
    st.sampled_from(MODES),
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3),
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
)
def test_any_schedule_of_ends_and_calls_loses_no_step(mode, schedules, calls):
    with rollout.Pool(partial(countdowns, mode, *schedules), num_workers=0) as pool:
        collector = rollout.Collector(pool, random_policy(), info_keys={"time": 0, "pushed": False})
        parts = [collector.collect(steps=steps) for steps in calls]
    assert all((part.t < steps).all() for part, steps in zip(parts, calls, strict=True))
    data = rollout.concat(parts)
    for env_id, lengths in enumerate(schedules):
        env, rows = Countdown(lengths), np.flatnonzero(data.env_id == env_id)
        assert len(rows) >= (sum(calls) if mode == "SameStep" else sum(calls) // 2)
        obs, _ = env.reset()
        for row in rows:
            after, reward, terminated, truncated, info = env.step(data.action[row])
            found = row_of(data, row, "obs", "reward", "terminated", "truncated", "next_obs")
            assert found == plain((obs, reward, terminated, truncated, after))
            assert data.infos["time"][row] == info["time"]
            assert data.infos["pushed"][row] == ("pushed" in info)
            obs = env.reset()[0] if terminated or truncated else after


@pytest.mark.parametrize("mode", MODES)
def test_each_env_gets_its_own_info(mode):
    with rollout.Pool(partial(countdowns, mode, [1], [5]), num_workers=0) as pool:
        assert list(pool.recv().infos) == [{"began": 0}] * 2
        pool.send([1, 0])
        batch = pool.recv()
    step = {"time": 1, "metrics": {"steps": 1}}
    assert list(batch.outcomes.infos) == [step | {"pushed": True}, step]
    assert list(batch.infos) == ([{"began": 1}, step] if mode == "SameStep" else [step])
    assert batch.metrics == {"steps": (2, 2, 1, 1)}


def test_hosts_of_different_sizes_and_modes_share_a_worker_with_plain_envs():
    factories = [partial(synced, "SameStep"), "CartPole-v1", partial(cartpoles, 3)]
    with rollout.Pool(factories, num_workers=1, seed=[1, 2, 3]) as pool:
        assert pool.env_ids == list(range(8))
        assert pool.add_workers(1, partial(cartpoles, 2)) == [8, 9]
        data = rollout.Collector(pool, random_policy()).collect(steps=50)
    assert_replays(data, factories[0], 1, [0, 1, 2, 3], 50)
    assert_replays(data, factories[2], 3, [5, 6, 7], 50)
    assert (data.env_id == 4).sum() == 50


def test_atari_hosts_keep_their_own_mode_though_their_metadata_is_shared():
    factories = [partial(breakout, mode) for mode in MODES]
    with rollout.Pool(factories, num_workers=1, seed=[1, 2]) as pool:
        data = rollout.Collector(pool, random_policy(4)).collect(steps=60)
    assert_replays(data, factories[0], 1, [0, 1], 60)
    assert_replays(data, factories[1], 2, [2, 3], 60)


def test_the_greatest_derived_seed_suits_atari():
    with rollout.Pool(partial(breakout, "NextStep"), 1, seed=[2**31 - 1]) as pool:
        assert len(pool.recv()) == 2


def test_derived_seeds_differ_between_all_envs():
    with rollout.Pool(partial(synced, "NextStep"), 3, num_workers=0, seed=0) as pool:
        assert len(np.unique(pool.recv(wait_all=True).obs, axis=0)) == 12


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_counts_each_env_of_a_host(mode):
    with rollout.Pool(partial(countdowns, mode, [1], [7]), num_workers=0) as pool:
        episodes = rollout.Collector(pool, random_policy()).evaluate(6)
    assert sorted(episodes.lengths.tolist()) == [1, 1, 1, 7, 7, 7]


def test_what_a_host_cannot_do_is_refused_and_leaves_it_usable():
    with pytest.raises(ValueError, match="autoreset=True"):
        rollout.Pool(cartpoles, num_workers=0, autoreset=False)
    with pytest.raises(ValueError, match="roles"):
        rollout.Pool(cartpoles, num_workers=0, roles=lambda env_id, agent: "all")
    with rollout.Pool(cartpoles, 2, num_workers=0) as pool:
        pool.recv(wait_all=True)
        for misuse in (
            partial(pool.send, [0, 0], [0, 1]),
            partial(pool.send, [0, 0, 0, 0], [3, 2, 1, 0]),
            partial(pool.reset, [0]),
            partial(pool.set_state, 0, None),
        ):
            with pytest.raises(ValueError, match="hosted vector env"):
                misuse()
        pool.send([0] * 4, [4, 5, 6, 7])
        pool.reset([0, 1, 2, 3])
        batch = pool.recv(wait_all=True)
    assert batch.first.tolist() == [True] * 4 + [False] * 4
    assert batch.cut.env_id.tolist() == [0, 1, 2, 3]


def without_finals():
    host = cartpoles(max_episode_steps=1)
    host.metadata = host.metadata | {"autoreset_mode": "SameStep"}
    return host


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (partial(synced, "Disabled"), None, "must reset itself"),
        (partial(breakout, "NextStep", batch_size=1), None, "found batch_size=1"),
        (without_finals, None, "expected a final_obs"),
        (partial(synced, "NextStep"), {"reset_mask": np.arange(4) < 2}, "found a reset_mask"),
    ],
)
def test_a_host_that_would_give_wrong_rows_is_an_error(factory, options, message):
    with pytest.raises(rollout.EnvError, match=message), rollout.Pool(factory, 1) as pool:
        pool.reset(options=options)
        pool.send(np.zeros(len(pool.recv()), int))
        pool.recv()


@pytest.mark.parametrize("mode", MODES)
def test_a_restart_cuts_every_life_of_the_host(tmp_path, mode):
    factory = partial(countdowns, mode, [9], [2, 9], [9], marker=tmp_path / "died")
    with rollout.Pool(factory, 1, on_failure="restart") as pool:
        with pytest.warns(rollout.RestartWarning):
            data = rollout.Collector(pool, random_policy()).collect(steps=4)
        assert pool.env_ids == [0, 1, 2]
    for env in range(3):
        own = data[data.env_id == env]
        assert own.obs["clock"].tolist() == [[0, 0], [0, 1]] * 2
        assert own.truncated.tolist() == [False, True, False, env == 1]
        assert len(set(own.life.tolist())) == 2
