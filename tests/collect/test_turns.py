"""Turn-based games under a `Collector`, against a plain serial loop."""

import pickle
from functools import partial

import numpy as np
import pettingzoo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from rollout.dataset import DatasetError
from rollout.runs.random_policy import policy_for
from tests.support.games import (
    Scramble,
    assert_as_serial,
    assert_as_serial_across_a_restart,
    moves_in,
    play,
    policy,
    results_in,
)
from tests.support.rollouts import assert_same, store

SEEDS = [3, 4, 5]


def classic(name):
    return partial(pettingzoo.make, "aec", f"classic/{name}")


def pool_of(make, **options):
    return rollout.Pool(make, len(SEEDS), seed=SEEDS, **{"num_workers": 0} | options)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("tictactoe_v3", [1, 1, 7, 21]),
        ("connect_four_v3", [5, 1, 44]),
        ("chess_v6", [3, 4]),
        ("texas_holdem_v4", [1, 2, 17, 20]),
    ],
)
def test_classic_games_give_the_serial_loops_transitions(name, calls):
    with pool_of(classic(name), num_workers=2) as pool:
        collector = rollout.Collector(pool, policy)
        data = rollout.concat([collector.collect(steps=steps) for steps in calls])
    assert_as_serial(data, classic(name), SEEDS, sum(calls))
    assert data.episodes.returns.sum() == 0
    assert name == "chess_v6" or data.episodes.returns.any()
    assert_as_serial_across_a_restart(classic(name), calls[-1])


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**20),
    players=st.integers(2, 5),
    parts=st.sampled_from([(), (2,)]),
    calls=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    by_role=st.booleans(),
)
def test_any_turn_order_and_any_calls_give_the_serial_loops_transitions(
    seed, players, parts, calls, by_role
):
    make, seeds = partial(Scramble, players, parts), [seed, seed + 1]
    roles = (lambda env_id, name: "odd" if int(name[1:]) % 2 else "even") if by_role else None
    with rollout.Pool(make, 2, seed=seeds, num_workers=0, roles=roles, global_state=True) as pool:
        collector = rollout.Collector(pool, {"odd": policy, "even": policy} if by_role else policy)
        collected = [collector.collect(steps=steps) for steps in calls]
    data = rollout.concat(pickle.loads(pickle.dumps(collected)))
    for env_id, seed in enumerate(seeds):
        expected, results = play(make(), seed, sum(calls), with_state=True)
        each = list(data.values()) if by_role else [data]
        found = [move for part in each if len(part) for move in moves_in(part, env_id)]
        assert sorted(found, key=lambda move: move.t) == expected
        ended = [result for part in each for result in results_in(part.episodes, env_id)]
        assert all(result in results for result in ended)
        assert sum(length for _, length in ended) == sum(length for _, length in results)
    for part in each:
        assert not len(part) or (part.extras["count"] == part.step).all()
        assert np.count_nonzero(part.next_row < 0) == len(set(part.life.tolist()))


def test_calls_join_into_what_one_longer_call_gives():
    results = []
    for calls in ([60], [1, 1, 2, 30, 1, 25]):
        with pool_of(Scramble, global_state=True) as pool:
            collector = rollout.Collector(pool, policy, info_keys=["time"])
            data = rollout.concat([collector.collect(steps=steps) for steps in calls])
        data.clock, data.tails.origin[:] = 0, 0
        results.append(data)
    whole, joined = results
    for name in ("t", "next_row", "infos", "ends", "moves", "global_state", "next_global_state"):
        assert_same(getattr(joined, name), getattr(whole, name), name)
    assert (whole.infos["time"] == whole.next_obs[:, 1]).all()


def test_a_move_that_closes_in_a_later_call_has_a_negative_t_and_bootstraps_the_one_before():
    with pool_of(classic("connect_four_v3")) as pool:
        collector = rollout.Collector(pool, policy)
        first, second = collector.collect(steps=4), collector.collect(steps=2)
    assert first.t.tolist() == [0] * 3 + [1] * 3 + [2] * 3
    assert second.t.tolist() == [-1] * 3 + [0] * 3
    assert first.bootstrap.agent_ids == ["player_1"] * 3 + ["player_0"] * 3
    assert_same(first.bootstrap.obs, second.obs)
    assert first.bootstrap.state.tolist() == second.extras["count"].tolist() == [1] * 3 + [2] * 3


def test_a_losers_advantage_comes_from_its_own_last_move():
    with pool_of(classic("tictactoe_v3")) as pool:
        data = rollout.Collector(pool, policy).collect(steps=40)
    _, returns = rollout.gae(data, np.zeros(len(data)), np.zeros(len(data.bootstrap)), 1, 1)
    outcome = dict(zip(data.episodes.life.tolist(), data.episodes.returns, strict=True))
    assert returns.tolist() == [outcome.get(life, 0) for life in data.life.tolist()]
    assert (data.reward[data.episodes.row] == data.episodes.returns).all()
    assert data.reward.min() == -1


def test_total_counts_whole_transitions_and_loses_none():
    with pool_of(Scramble, num_workers=2) as pool:
        collector = rollout.Collector(pool, policy)
        parts = [collector.collect(total=rows) for rows in (1, 10, 50)]
    assert all(len(part) >= rows for part, rows in zip(parts, (1, 10, 50), strict=True))
    data = rollout.concat(parts)
    for env_id, seed in enumerate(SEEDS):
        assert moves_in(data, env_id) == play(Scramble(), seed, data.moves.get(env_id, 0))[0]


@pytest.mark.parametrize("crash_at", [5, 6, 13])
def test_a_restart_drops_the_open_moves_of_its_game_and_truncates_those_before(crash_at, tmp_path):
    make = partial(Scramble, crash_at=crash_at, marker=tmp_path / "crashed")
    with rollout.Pool(make, 1, seed=[3], on_failure="restart") as pool:
        collector = rollout.Collector(pool, policy)
        with pytest.warns(rollout.RestartWarning):
            parts = [collector.collect(steps=4), collector.collect(steps=26)]
    data = rollout.concat(parts)
    found, expected = moves_in(data, 0), play(Scramble(), 3, crash_at - 1)[0]
    before = [move._replace(truncated=False) for move in found if move.t < crash_at - 1]
    assert before == [move._replace(truncated=False) for move in expected]
    after = data[data.t >= crash_at - 1]
    assert len(after) > 10
    assert np.count_nonzero(after.step == 0) == len(set(after.life.tolist()))
    cut = (parts[1].next_row < 0) & (parts[1].t < crash_at - 5)
    assert (parts[1].terminated | parts[1].truncated)[cut].all()


def test_agents_that_never_moved_are_in_episodes_and_datasets(tmp_path):
    with pool_of(Scramble) as pool:
        collector = rollout.Collector(pool, policy)
        parts = [collector.collect(steps=steps) for steps in (1, 40, 19)]
        store(tmp_path, parts, both=(pool.observation_space, pool.action_space))
    dataset = rollout.load(tmp_path)
    assert_same(list(dataset), parts)
    data = rollout.concat(dataset)
    assert_as_serial(data, Scramble, SEEDS, 60)
    unplayed = data.episodes.lengths == 0
    assert data.episodes.returns[unplayed].any()
    assert (data.episodes.row[unplayed] == -1).all()
    assert_same(data[:].episodes, data.episodes)
    assert data[::2].episodes.lengths.all()
    lives = sorted(life.reward.sum() for life in dataset.episodes())
    assert lives == sorted(data.episodes.returns[~unplayed])

    from rollout.dataset.minari import to_minari

    with pytest.MonkeyPatch.context() as patch, pytest.raises(DatasetError, match="one agent"):
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
        to_minari(dataset, "scramble-v0")


def test_evaluate_counts_whole_games_whose_returns_sum_to_zero():
    with pool_of(Scramble) as pool:
        collector = rollout.Collector(pool, policy)
        collector.collect(steps=5)
        episodes = collector.evaluate(30, seed=SEEDS)
        after = collector.collect(steps=5)
    assert (after.t >= 0).all()
    assert (episodes.lengths == 0).any()
    for env_id, seed in enumerate(SEEDS):
        found = results_in(episodes, env_id)
        assert len(found) >= 20
        assert sum(returns for returns, _ in found) == 0
        assert set(found) <= set(play(Scramble(), seed, 200)[1])


def test_another_policys_extras_cannot_mix_with_those_of_open_moves():
    with pool_of(classic("tictactoe_v3")) as pool:
        collector = rollout.Collector(pool, policy)
        collector.collect(steps=3)
        collector.policy = policy_for(pool.observation_space, pool.action_space, 0)
        with pytest.raises(rollout.Misfit, match=r"flush\(\) and pool.reset\(\)"):
            collector.collect(steps=3)
        assert len(collector.flush()) == 0
        pool.reset()
        assert len(collector.collect(steps=3)) == 6


def test_an_interrupted_call_keeps_its_open_moves():
    def stop():
        if next(countdown, None) is None:
            raise KeyboardInterrupt

    countdown = iter(range(7))
    with pool_of(Scramble) as pool:
        collector = rollout.Collector(pool, policy)
        collector.heed = stop
        with pytest.raises(KeyboardInterrupt):
            collector.collect(steps=50)
        collector.heed = lambda: None
        data = rollout.concat([collector.flush(), collector.flush(), collector.collect(steps=9)])
    for env_id, seed in enumerate(SEEDS):
        assert moves_in(data, env_id) == play(Scramble(), seed, data.moves[env_id])[0]
