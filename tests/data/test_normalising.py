import json
import os
import pickle
from collections import defaultdict
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout import Misfit, Normalizer, Ragged, RewardScaler, UsageError
from rollout._tree import objects
from tests.support.agents import Churn
from tests.support.envs import Counter, Echo, Noisy, zeros
from tests.support.rollouts import assert_same, numbered


def box(*shape, dtype=np.float32, high=99):
    return spaces.Box(0, high, shape, dtype)


def standard(values, seen):
    seen = np.asarray(seen, np.float64)
    return np.clip((values - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8), -10, 10)


def collect(env, steps, policy=zeros, **options):
    with rollout.Pool(env, 3, num_workers=0, seed=0, **options) as pool:
        return rollout.Collector(pool, policy).collect(steps=steps)


@pytest.mark.parametrize("seed", range(12))
def test_any_split_into_batches_gives_the_statistics_of_all_rows(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = (
        [(), (1,), (5,), (4, 9)][seed % 4],
        [np.float32, float, np.uint8, int, np.float16][seed % 5],
    )
    rows = rng.normal(50, 9, (600, *shape)).astype(dtype, order="CF"[seed // 6])
    normalizer = Normalizer(box(*shape, dtype=dtype))
    for part in np.split(
        rows, np.sort([0, *rng.integers(0, 601, 2 + seed % 2 * 30)])
    ):  # some are empty
        normalizer.update(part)
    before = normalizer.state_dict()
    found = normalizer(rows)
    assert found.dtype == (np.float64 if dtype is float else np.float32)
    np.testing.assert_allclose(found, standard(rows, rows), atol=1e-5)
    assert (normalizer(rows[7]) == found[7]).all()
    assert (normalizer(rows.reshape(60, 10, *shape))[1, 2] == found[12]).all()
    assert normalizer(rows[:0]).shape == (0, *shape)
    assert normalizer.state_dict() == before


def test_a_row_counts_after_billions_and_a_large_mean_does_not_hide_the_variance():
    normalizer, seen = Normalizer(box(dtype=float)), 5 * 10**9
    normalizer.load_state_dict({"count": seen, "mean": 1e6, "var": 1.0})
    for _ in range(500):
        normalizer.update(np.float32([1e6 + 1000]))
    share, state = Fraction(500, seen + 500), normalizer.state_dict()
    assert state["count"] == seen + 500
    assert state["mean"] - 1e6 == pytest.approx(float(1000 * share), rel=1e-3)
    assert state["var"] == pytest.approx(float((1 - share) * (1 + 10**6 * share)), rel=1e-9)


def test_it_agrees_with_gymnasiums_wrapper():
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    normalizer = Normalizer(env.unwrapped.observation_space)
    env.action_space.seed(0)
    env.reset(seed=0)
    normalizer.update(env.unwrapped._get_obs())
    for _ in range(150):
        expected = env.step(env.action_space.sample())[0]
        normalizer.update(env.unwrapped._get_obs())
    np.testing.assert_allclose(normalizer(env.unwrapped._get_obs()), expected, atol=1e-3)


NESTED = spaces.Dict(
    {
        "a.b": spaces.Tuple([spaces.Discrete(9), box(2)]),
        "units": spaces.Sequence(spaces.Dict({"hp": box(2), "kind": spaces.Discrete(4)})),
        "graph": spaces.Graph(box(3), box(1)),
        "actors": spaces.Sequence(box(dtype=np.int64), stack=True),
        "legal": box(4, dtype=np.int8, high=1),
        "action_mask": box(4, high=1),
        "tokens": box(4, dtype=np.int64),
        "name": spaces.Text(4),
    }
)


def nested_rollout():
    NESTED.seed(0)
    return collect(partial(Echo, NESTED), 9, lambda b: [NESTED.sample() for _ in range(len(b))])


def continuous_leaves(obs):
    graph = obs["graph"]
    return obs["a.b"][1], obs["units"].values["hp"], graph["nodes"].values, graph["edges"].values


def test_only_continuous_leaves_change():
    data, normalizer = nested_rollout(), Normalizer(NESTED, skip=["tokens"])
    normalizer.update(data)
    found = normalizer(data.obs)
    for new, raw in zip(continuous_leaves(found), continuous_leaves(data.obs), strict=True):
        np.testing.assert_allclose(new, standard(raw, raw), atol=1e-5)
        new[:] = raw
    assert_same(found, data.obs)

    loaded = Normalizer(NESTED, skip="tokens")
    loaded.load_state_dict(json.loads(json.dumps(normalizer.state_dict())))
    assert_same(loaded(data.obs), normalizer(data.obs))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[1, 2], [3, np.nan]], r"obs\['b'\]\[1, 1\].*nan"),
        ([[-np.inf, 2]], r"obs\['b'\]\[0, 0\].*-inf"),
        ([[1e200, 0], [0, 0]], r"1e\+200"),
        (np.ones((2, 1)), r"shape \(2,\), found \(2, 1\)"),
        ([["x", "y"]], "expected numbers"),
    ],
)
def test_bad_observations_change_nothing(bad, message):
    normalizer = Normalizer(spaces.Dict({"a": box(), "b": box(2)}))
    before = normalizer.state_dict()
    with pytest.raises(Misfit, match=message):
        normalizer.update({"a": np.ones(2), "b": np.array(bad)})
    assert normalizer.state_dict() == before


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="each role"):
        Normalizer({"prey": box(2)})
    with pytest.raises(ValueError, match="imgae"):
        Normalizer(NESTED, skip=["imgae"])
    with pytest.raises(TypeError, match="map_obs"):
        Normalizer(box(2))(numbered(1))
    with pytest.raises(Misfit, match=r"state\['mean'\]"):
        Normalizer(box(2)).load_state_dict(Normalizer(box(3)).state_dict())
    with pytest.raises(TypeError, match="each role"):
        RewardScaler().update({"prey": numbered(1)})
    with pytest.raises(UsageError, match="update"):
        RewardScaler()(numbered(1))


def test_a_normaliser_that_is_never_updated_warns():
    normalizer = Normalizer(box(2))
    with pytest.warns(UserWarning, match="update"):
        for _ in range(10_000):
            normalizer(np.ones(2))


def serial_returns(rollouts, gamma):
    running, seen = defaultdict(float), []
    for data in rollouts:
        for key, reward in zip(zip(data.origin, data.life, strict=True), data.reward, strict=True):
            running[key] = gamma * running[key] + reward
            seen.append(running[key])
    return np.array(seen)


@pytest.mark.parametrize("seed", range(6))
def test_returns_follow_lives_across_calls_cuts_pools_and_checkpoints(seed):
    rng, scaler, rollouts = np.random.default_rng(seed), RewardScaler(0.9), []
    make = partial(rollout.Pool, Churn, 3, seed=seed, num_workers=0)
    with make() as one, make() as other:  # with the same life ids
        collectors = [rollout.Collector(pool, zeros) for pool in (one, other)]
        for _ in range(25):
            size = {rng.choice(["steps", "total"]): int(rng.integers(1, 6))}
            chosen = rng.permutation(collectors)[: rng.integers(1, 3)]
            data = rollout.concat([collector.collect(**size) for collector in chosen])
            if seed % 2:
                data.reward = data.reward[:, None] ** [1, 3]
            rollouts += [data, data[:0]]
            scaler.update(data)
            scaler.update(data[:0])
            if rng.random() < 0.2:
                one.reset()
            state, scaler = json.dumps(scaler.state_dict()), RewardScaler(0.9)
            scaler.load_state_dict(json.loads(state))
    std = np.sqrt(serial_returns(rollouts, 0.9).var(0) + 1e-8)
    np.testing.assert_allclose(scaler(data), data.reward / std, rtol=1e-6)
    assert scaler(data[:0]).shape == data.reward[:0].shape


def test_lives_that_never_end_are_forgotten(monkeypatch):
    monkeypatch.setattr("rollout._data.reward_scaler._MOST_ABSENT_LIVES", 4)
    scaler = RewardScaler()
    with rollout.Pool(Counter, 3, num_workers=0) as pool:
        for _ in range(5):
            scaler.update(rollout.Collector(pool, zeros).collect(steps=2))
            pool.reset()
    assert len(scaler.state_dict()["lives"]) == 3
    for _ in range(4):
        scaler.update(collect(Counter, 2))
    assert len(scaler.state_dict()["lives"]) == 3 + 4


@pytest.mark.parametrize("bad", [[1, np.nan], [np.inf, 1], [[1, 2], [3, 4]], [None, 1]])
def test_bad_rewards_change_nothing(bad):
    scaler, data = RewardScaler(), numbered(1, rows=5)
    scaler.update(data[:2])
    before, later = scaler.state_dict(), data[2:4]
    later.reward = np.array(bad)
    with pytest.raises(Misfit, match="reward"):
        scaler.update(later)
    assert scaler.state_dict() == before


@pytest.mark.parametrize("rows", [slice(None), slice(0), slice(None, None, 2), [9, 3, 3, 0]])
def test_map_obs_maps_each_observation_once_and_shares_nothing(rows):
    data, seen = collect(Noisy, 12)[rows], []
    before = pickle.loads(pickle.dumps(data))

    def double(obs):
        seen.append(len(obs["x"]))
        obs["x"] *= 2
        return obs["x"]

    mapped = data.map_obs(double)
    assert sum(seen) == len(data) + np.count_nonzero(data.next_row < 0)
    assert_same(mapped.reward, data.reward)
    mapped.reward += 1
    mapped.episodes.returns += 1
    assert_same(data, before)
    assert_same(mapped.obs, 2 * data.obs["x"])
    assert_same(mapped.next_obs, 2 * data.next_obs["x"])
    assert_same(mapped.bootstrap.obs, 2 * data.bootstrap.obs["x"])


def test_map_obs_carries_edits_and_takes_ragged_and_large_observations():
    data = numbered(1, rows=50, width=4000)
    for edit in ("reward", "obs", "next_obs"):
        getattr(data, edit)[:] //= 2
        mapped = data.map_obs(np.sqrt)
        assert_same((mapped.obs, mapped.next_obs), (np.sqrt(data.obs), np.sqrt(data.next_obs)))
    data = nested_rollout()
    mapped = data.map_obs(lambda obs: obs["units"])
    assert isinstance(mapped.obs, Ragged)
    assert_same(mapped.next_obs, data.next_obs["units"])
    with pytest.raises(Misfit, match="expected 27 rows"):
        data.map_obs(lambda obs: obs["legal"][:1])


def test_a_fork_cannot_edit_what_map_obs_made_of_edited_columns():
    data = numbered(1, rows=50, width=4000)
    data.obs[:], data.next_obs[:] = 4, 9
    mapped = data.map_obs(np.sqrt)
    if not (child := os.fork()):
        mapped.obs[:] = mapped.next_obs[:] = 0
        os._exit(0)
    os.waitpid(child, 0)
    assert (mapped.obs == 2).all()
    assert (mapped.next_obs == 3).all()


def test_nor_the_arrays_inside_objects_that_it_made():
    mapped = numbered(1, rows=3, width=4).map_obs(lambda obs: objects(np.ones(9000) for _ in obs))
    if not (child := os.fork()):
        mapped.obs[0][:] = 0
        os._exit(0)
    os.waitpid(child, 0)
    assert mapped.obs[0].all()
