"""Collecting, evaluating, and what a `Rollout` offers."""

import pickle
from functools import cache, partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

import rollout
from rollout import Act, Ragged
from rollout import _tree as tree
from tests.support.envs import Counter, Echo, Noisy, Scripted, zeros

COLUMNS = "obs action reward terminated truncated env_id agent t life step next_row next_obs extras"


def summing(batch):
    """Row-wise and recurrent: its state is the sum of its life's earlier observations."""
    before = np.zeros_like(batch.obs["x"]) if batch.state is None else batch.state["sum"]
    return Act(batch.obs["n"][0] % 3, {"state": before}, {"sum": before + batch.obs["x"]})


def contents(data):
    episodes, bootstrap = data.episodes, data.bootstrap
    columns = {name: getattr(data, name) for name in COLUMNS.split()}
    columns["bootstrap"] = data.bootstrap_rows, bootstrap.obs, bootstrap.state, bootstrap.env_id
    columns["episodes"] = episodes.life, episodes.returns, episodes.lengths, episodes.terminated
    return tree.map_leaves(lambda leaf: (str(leaf.dtype), leaf.shape, leaf.tobytes()), columns)


@cache
def noisy(num_workers, *calls):
    with rollout.Pool(Noisy, 10, num_workers=num_workers, seed=3) as pool:
        collector = rollout.Collector(pool, summing)
        return [collector.collect(steps=steps) for steps in calls]


def test_a_rollout_as_a_table():
    with rollout.Pool([partial(Counter, 2), partial(Counter, 3, False, True)]) as pool:
        data = rollout.Collector(pool, lambda batch: batch.env_id + 1, info_keys=["count"]).collect(
            steps=3
        )
    columns = (
        data.t,
        data.env_id,
        data.obs[:, 0],
        data.action,
        data.next_obs[:, 0],
        data.step,
        data.next_row,
    )
    assert np.column_stack([*columns, data.terminated, data.truncated]).tolist() == [
        # t, env, obs, action, next obs, step, next row, terminated, truncated
        [0, 0, 0, 1, 1, 0, 2, 0, 0],
        [0, 1, 0, 2, 1, 0, 3, 0, 0],
        [1, 0, 1, 1, 2, 1, -1, 1, 0],
        [1, 1, 1, 2, 2, 1, 5, 0, 0],
        [2, 0, 0, 1, 1, 0, -1, 0, 0],
        [2, 1, 2, 2, 3, 2, -1, 0, 1],
    ]
    assert data.infos["count"].tolist() == [1, 1, 2, 2, 1, 3]
    assert (data.bootstrap_rows.tolist(), data.bootstrap.obs.tolist()) == ([4, 5], [[1], [3]])
    assert data.bootstrap.infos.column("count").tolist() == [1, 3]
    assert (data.episodes.returns.tolist(), data.episodes.terminated.tolist()) == (
        [2, 3],
        [True, False],
    )
    assert list(data.episodes.infos) == [{"count": 2}, {"count": 3}]
    assert len(set(data.life)) == 3


@pytest.mark.parametrize("num_workers", [1, 3, 10])
@pytest.mark.usefixtures("start_method")
def test_the_worker_count_and_timing_change_no_byte(num_workers):
    assert contents(noisy(num_workers, 30)[0]) == contents(noisy(0, 30)[0])


def test_consecutive_calls_join_into_one_longer_call():
    assert contents(rollout.concat(noisy(2, 7, 1, 22))) == contents(noisy(0, 30)[0])


def test_recurrent_state_follows_each_life_to_its_bootstrap():
    (data,) = noisy(3, 30)
    after = data.extras["state"] + data.obs["x"]
    linked = data.next_row >= 0
    assert not data.extras["state"][data.step == 0].any()
    assert (data.extras["state"][data.next_row[linked]] == after[linked]).all()
    assert (data.bootstrap.state["sum"] == after[data.bootstrap_rows]).all()
    assert data.truncated[data.bootstrap_rows].any()


@given(st.lists(st.integers(0, 299), unique=True))
def test_selected_rows_keep_their_successors_and_join_again(rows):
    (data,) = noisy(0, 30)
    part = pickle.loads(pickle.dumps(data[np.array(rows, int)]))
    assert (part.next_obs["x"] == data.next_obs["x"][rows]).all()
    assert (part.bootstrap.obs["x"] == part.next_obs["x"][part.bootstrap_rows]).all()
    assert part.next_row.tolist() == [
        rows.index(n) if n in rows else -1 for n in data.next_row[rows]
    ]
    assert part.episodes.life.tolist() == part.life[part.terminated | part.truncated].tolist()
    whole, expected = (
        contents(rollout.concat([part, data[~np.isin(range(300), rows)]])),
        contents(data),
    )
    assert whole.pop("bootstrap")[:2] == expected.pop("bootstrap")[:2]
    assert whole == expected


def test_rollouts_of_different_runs_are_not_linked():
    parts = []
    for seed, skipped in ((0, 1), (1, 2)):
        with rollout.Pool(Counter, 1, num_workers=0, seed=seed) as pool:
            collector = rollout.Collector(pool, zeros)
            collector.collect(steps=skipped)
            parts.append(collector.collect(steps=1))
    assert rollout.concat(parts).next_row.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 5.5), (True, False, 1), (True, True, 1)]
)
@pytest.mark.usefixtures("start_method")
def test_only_a_time_limit_is_bootstrapped(terminated, truncated, target):
    with rollout.Pool(partial(Counter, 5, terminated, truncated), 1, num_workers=1) as pool:
        data = rollout.Collector(pool, zeros).collect(steps=6)
    _, returns = rollout.gae(data, data.obs, data.bootstrap.obs, gamma=0.9, lam=0)
    assert returns[4] == pytest.approx(target)


@given(st.floats(0, 1), st.floats(0, 1), st.permutations(range(300)))
def test_gae_equals_its_definition_in_any_row_order(gamma, lam, order):
    data = noisy(0, 30)[0][order]
    values, next_values = data.obs["x"].sum(1, float), data.next_obs["x"].sum(1, float)
    errors = data.reward + gamma * next_values * ~data.terminated - values
    expected = [
        sum((gamma * lam) ** (data.step[later] - step) * errors[later])
        for life, step in zip(data.life, data.step, strict=True)
        for later in [(data.life == life) & (data.step >= step)]
    ]
    advantages, returns = rollout.gae(
        data, values, data.bootstrap.obs["x"].sum(1, float), gamma, lam
    )
    np.testing.assert_allclose(advantages, expected, atol=1e-9)
    np.testing.assert_allclose(returns, advantages + values)


def test_gae_names_values_of_the_wrong_length():
    (data,) = noisy(0, 30)
    with pytest.raises(ValueError, match=r"bootstrap_values of shape \(\d+,\), found \(1,\)"):
        rollout.gae(data, np.zeros(300), [0])


def test_a_total_comes_from_the_fastest_envs():
    with rollout.Pool([Counter, partial(Counter, delay=0.2)], num_workers=2) as pool:
        data = rollout.Collector(pool, zeros).collect(total=200)
        assert pool.in_flight == 0
    counts = np.bincount(data.env_id)
    assert 200 <= len(data) <= 201
    assert counts[0] > 10 * counts[1] > 0


def test_what_a_policy_edits_or_reuses_is_stored_as_it_was():
    buffer = np.zeros(4)

    def careless(batch):
        rows = len(batch)
        buffer[:rows] = batch.obs[:, 0]
        ragged = Ragged.from_lengths(np.repeat(batch.env_id, batch.step), batch.step)
        batch.obs[:] = batch.env_id[:] = batch.step[:] = -1
        return Act(np.zeros(rows, np.int32), {"seen": (buffer[:rows],), "ragged": ragged})

    with rollout.Pool(Counter, 4) as pool:
        data = rollout.Collector(pool, careless).collect(steps=7)
    assert data.obs[:, 0].tolist() == data.extras["seen"][0].tolist() == data.step.tolist()
    assert [row.tolist() for row in data.extras["ragged"]] == [
        [env] * step for env, step in zip(data.env_id, data.step, strict=True)
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda rows: 1 / 0, "division"),
        (lambda rows: Act([5] * rows, {"v": np.zeros(rows)}), "from 0 to 2"),
        (
            lambda rows: Act([0] * rows, {"v": np.zeros(rows + 1)}),
            r"extras\['v'\]: expected \d rows",
        ),
        (lambda rows: Act([0] * rows, {"w": np.zeros(rows)}), "as before"),
        (lambda rows: Act([0] * rows, {"v": np.zeros(rows)}, 0.0), "state: expected"),
    ],
)
def test_a_failing_policy_loses_no_row(mistake, message):
    def sound(batch):
        return Act(zeros(batch), {"v": batch.obs[:, 0]})

    with rollout.Pool(Counter, 3, num_workers=1) as pool:
        collector = rollout.Collector(pool, lambda b: mistake(len(b)) if 3 in b.step else sound(b))
        with pytest.raises(Exception, match=message):
            collector.collect(steps=8)
        collector.policy = sound
        data = collector.collect(steps=8)
    assert data.extras["v"].tolist() == np.repeat([0, 1, 2, 3, 4, 0, 1, 2], 3).tolist()


def test_an_info_key_that_comes_and_goes_needs_a_default():
    env = partial(Scripted, [{"info": {"won": 0}}, {}] * 2)
    with rollout.Pool(env, 1, num_workers=0) as pool:
        data = rollout.Collector(pool, zeros, info_keys={"won": -1}).collect(steps=2)
        assert data.infos["won"].tolist() == [0, -1]
        collector = rollout.Collector(pool, zeros, info_keys=["won"])
        with pytest.raises(KeyError, match="env 0 gave no info 'won'"):
            collector.collect(steps=3)
        assert collector.flush().infos["won"].tolist() == [0, None]


@pytest.mark.usefixtures("start_method")
def test_short_episodes_do_not_crowd_out_long_ones():
    envs = [partial(Counter, 2, delay=0.001)] * 2 + [partial(Counter, 50, delay=0.005)] * 2
    with rollout.Pool(envs, num_workers=4) as pool:
        collector = rollout.Collector(pool, zeros)
        collector.collect(steps=1)
        episodes = collector.evaluate(episodes=8)
        assert (len(episodes), episodes.lengths.mean()) == (8, 26)
        assert collector.evaluate(episodes=1).env_id.tolist() == [0]
        assert collector.collect(steps=1).step.tolist() == [0] * 4


def test_a_seeded_evaluation_repeats():
    with rollout.Pool(Noisy, 3) as pool:
        collector = rollout.Collector(pool, summing)
        first, again, other = (collector.evaluate(7, seed).returns.tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_slow_envs_do_not_change_the_batches_of_an_ordered_pool():
    envs = [partial(Counter, delay=delay) for delay in (0, 0, 0.25, 0)]
    seen = []
    with rollout.Pool(envs, num_workers=2, ordered=True, min_process_steps=4) as pool:
        rollout.Collector(pool, lambda b: seen.append(len(b)) or zeros(b)).collect(steps=3)
    assert seen == [4, 4, 4]


def test_a_policy_may_look_at_the_waiting_envs():
    def curious(batch):
        pool.waiting()
        return batch.env_id

    with rollout.Pool(partial(Echo, Discrete(4)), 4, num_workers=2, ordered=True) as pool:
        pool.min_process_steps = 3
        data = rollout.Collector(pool, curious).collect(steps=6)
    assert data.next_obs.tolist() == data.env_id.tolist()
