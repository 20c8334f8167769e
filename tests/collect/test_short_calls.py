"""A small rollout builds its columns when they are read, and nobody can tell."""

import dataclasses
import pickle
import random
import threading
from functools import partial

import numpy as np
import pytest

import rollout
from rollout._data.table import lazy
from tests.support.envs import Counter, Noisy, zeros
from tests.support.rollouts import assert_same

COLUMNS = [field.name for field in dataclasses.fields(rollout.Rollout)]
PLAIN = "reward", "terminated", "truncated", "env_id", "agent", "t", "life", "step", "next_row"


def calls(env, steps, num_envs=3, **options):
    with rollout.Pool(env, num_envs, num_workers=0, seed=1, **options) as pool:
        collector = rollout.Collector(pool, zeros)
        return [collector.collect(steps=each) for each in steps]


@pytest.mark.parametrize("env", [partial(Counter, 4), Noisy])
def test_short_calls_that_are_read_after_the_close_join_into_a_long_one(env):
    joined, [whole] = rollout.concat(calls(env, [1, 2] * 30)), calls(env, [90])
    for name in "obs", "next_obs", "action", *PLAIN, "episodes", "bootstrap_rows":
        assert_same(getattr(joined, name), getattr(whole, name), name)


@pytest.mark.parametrize("seed", range(5))
def test_editing_a_column_changes_none_that_is_read_later(seed):
    def read(data, name):
        return pickle.dumps(getattr(data, name))

    [data], [untouched] = (calls(partial(Counter, 4), [9]) for _ in range(2))
    names = ["obs", "next_obs", "action", *PLAIN, "episodes", "_episode_numbers"]
    for name in random.Random(seed).sample(names, len(names)):
        assert read(data, name) == read(untouched, name), name
        column = getattr(data, name)
        (column.row if name == "episodes" else column)[...] = 1


def test_a_thread_that_is_slow_to_build_a_column_undoes_no_edit():
    begun, edited = threading.Event(), threading.Event()

    class Table:
        @lazy
        def column(self):
            if not begun.is_set():
                begun.set()
                edited.wait()
            return [0]

    table = Table()
    slow = threading.Thread(target=lambda: table.column)
    slow.start()
    begun.wait()
    table.column[0] = 1
    edited.set()
    slow.join()
    assert table.column == [1]


def test_a_copy_is_the_same_whether_or_not_the_columns_were_read():
    [data] = calls(Noisy, [5])
    unread, origin = pickle.loads(pickle.dumps(data)), data.origin
    assert_same(dataclasses.replace(data, **{n: getattr(data, n) for n in COLUMNS}), unread)
    assert_same(origin, unread.origin)


def test_the_origin_is_that_of_the_tails_before_they_are_built():
    [data] = calls(Noisy, [2])
    assert data.origin.tolist() == [data.tails.origin[0]] * 6


def test_each_call_has_its_own_clock():
    assert len({data.clock for _ in range(2) for data in calls(Noisy, [1] * 5)}) == 10


def every_hundredth(env_id, agent):
    return "many" if env_id % 100 else "few"


def test_rows_are_in_order_when_their_env_ids_are_far_apart():
    with rollout.Pool(Counter, 301, num_workers=2, roles=every_hundredth, first_env_id=500) as pool:
        collector = rollout.Collector(pool, {"few": zeros, "many": zeros})
        for steps in 1, 3, 40:
            data = collector.collect(steps=steps)["few"]
            assert data.t.tolist() == np.arange(steps).repeat(4).tolist()
            assert data.env_id.tolist() == [500, 600, 700, 800] * steps
            assert (data.next_obs[:, 0] == data.obs[:, 0] + 1).all()
