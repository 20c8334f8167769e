"""`sequences` cuts each life as a plain loop would."""

from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import rollout
from rollout import Ragged
from rollout._data.sequences import STATE_KEY, sequences
from tests.support import games
from tests.support.agents import Churn
from tests.support.envs import Counter, zeros
from tests.support.rollouts import numbered, store


@pytest.fixture(scope="module")
def churn():
    with rollout.Pool(Churn, num_envs=3, num_workers=0, seed=0) as pool:
        return rollout.Collector(pool, zeros).collect(steps=20)


def test_a_table_of_rows():
    with rollout.Pool(partial(Counter, 5), num_envs=1, num_workers=0) as pool:
        found = sequences(rollout.Collector(pool, zeros).collect(steps=8), 2, burn_in=1)
    assert found.rows.tolist() == [[-1, 0, 1], [1, 2, 3], [3, 4, -1], [-1, 5, 6], [6, 7, -1]]
    assert found.mask.tolist() == [[0, 1, 1], [0, 1, 1], [0, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert found.valid.tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 0], [0, 1, 1], [1, 1, 0]]
    assert found.first_rows.tolist() == [0, 1, 3, 5, 6]
    assert found.obs[..., 0].tolist() == [[0, 0, 1], [1, 2, 3], [3, 4, 3], [0, 0, 1], [1, 2, 1]]
    assert found[[2]].next_obs[..., 0].tolist() == [[4, 5, 4]]


def by_a_loop(data, length, burn_in):
    row_of = {key: row for row, key in enumerate(zip(data.life, data.step, strict=True))}
    for life, step in row_of:
        if (life, step - 1) in row_of:
            continue
        rows = []
        while (life, step + len(rows)) in row_of:
            rows.append(row_of[life, step + len(rows)])
        padded = [-1] * burn_in + rows + [-1] * length
        yield from (padded[at : at + burn_in + length] for at in range(0, len(rows), length))


@pytest.mark.parametrize("seed", range(12))
def test_any_selection_of_many_agents_rows(churn, seed):
    random = np.random.default_rng(seed)
    data = churn[random.permutation(len(churn))[seed * 3 :]] if seed % 2 else churn
    length, burn_in = random.integers([1, 0], 5)
    found = sequences(data, length, burn_in)
    assert found.rows.tolist() == list(by_a_loop(data, length, burn_in))
    assert sorted(found.rows[found.mask]) == list(range(len(data)))
    batch = found[random.permutation(len(found))[:7]]
    for name in ("obs", "action", "reward", "next_obs", "terminated", "life", "step"):
        column = getattr(batch, name)
        assert column.shape[:2] == (7, burn_in + length)
        assert (column[batch.valid] == getattr(data, name)[batch.rows[batch.valid]]).all()


def test_nested_and_ragged_columns():
    units = Ragged.from_lengths({"at": np.arange(6)}, [1, 2, 3])
    found = sequences(numbered(0, extras={"units": units, "pair": (np.arange(3),)}), 2)
    assert found.extras["pair"][0].tolist() == [[0, 1], [2, 2]]
    assert found.extras["units"][0][1]["at"].tolist() == [1, 2]
    assert found.extras["units"].values.lengths.tolist() == [1, 2, 3, 3]
    assert found[1].take(np.arange(3) * 2).tolist() == [[4, 4]]
    with pytest.raises(ValueError, match="expected 3 rows, found 4"):
        found.take(np.arange(4))


@pytest.mark.parametrize(("length", "burn_in"), [(1, 0), (3, 0), (4, 1), (4, 4), (3, 7)])
def test_sequences_start_where_the_state_was_kept(length, burn_in):
    kept = np.arange(17) % length == 0
    states = Ragged.from_lengths({"h": np.flatnonzero(kept)}, kept)
    found = sequences(numbered(0, rows=17, extras={STATE_KEY: states}), length, burn_in)
    assert found.rows[found.mask].tolist() == list(range(17))
    assert (found.first_rows == np.maximum(found.rows[:, burn_in] - burn_in, 0)).all()
    assert found[::-1].state["h"].tolist() == found.first_rows[::-1].tolist()
    assert found.extras == {}


Memory = namedtuple("Memory", "seen unused")


def remembering(batch):
    """Its state is the sum of the life's observations, which it edits in place."""
    seen = np.zeros((len(batch), 3)) if batch.state is None else batch.state.seen
    extras = {"given": seen.copy()}
    seen += batch.obs
    turn_based = "action_mask" in batch.infos[0]
    action = batch.infos.column("action_mask").argmax(1) if turn_based else zeros(batch)
    return rollout.Act(action, extras, Memory(seen, None))


@pytest.mark.parametrize("env", [Churn, games.Scramble])
@pytest.mark.parametrize(("length", "burn_in"), [(1, 0), (2, 0), (3, 1), (2, 3)])
def test_a_collector_keeps_the_state_only_where_sequences_start(env, length, burn_in, tmp_path):
    with rollout.Pool(env, num_envs=3, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, remembering, state_every=length)
        parts = [collector.collect(steps=7), collector.collect(total=20)]
        parts += [collector.collect(steps=steps) for steps in (1, 1, 12)]
        store(tmp_path / "data", parts, both=(pool.observation_space, pool.action_space))
    for data in parts:
        assert data.extras[STATE_KEY].lengths.sum() == len(list(by_a_loop(data, length, 0)))
    for data in [*filter(len, parts), rollout.concat(parts)]:
        found = data.sequences(length, burn_in)
        assert sorted(found.rows[found.mask]) == list(range(len(data)))
        assert (found.state.seen == data.extras["given"][found.first_rows]).all()
    loaded = rollout.concat(rollout.load(tmp_path / "data")).sequences(length, burn_in)
    assert (loaded.state[0] == found.state.seen).all()


def test_a_state_that_was_not_kept_is_an_error():
    states = Ragged.from_lengths(np.zeros(1), [1, 0, 0])
    for extras in ({}, {STATE_KEY: states}):
        found = sequences(numbered(0, extras=extras), 2)
        assert found.rows.tolist() == [[0, 1], [2, -1]]
        with pytest.raises(rollout.UsageError, match="state_every=2"):
            _ = found.state


def test_no_rows_repeated_rows_and_bad_arguments():
    data = numbered(0)
    assert sequences(data[:0], 4, 1).obs.shape == (0, 5, 2)
    repeated = sequences(data[[0, 0, 1, 2, 1]], 4)
    assert sorted(repeated.rows[repeated.mask]) == list(range(5))
    for arguments, name in [((0,), "length"), ((2, -1), "burn_in")]:
        with pytest.raises(ValueError, match=name):
            sequences(data, *arguments)
