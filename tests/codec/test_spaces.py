"""Data of any space travels unchanged, and data that does not fit is an error."""

from collections import OrderedDict
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from rollout import Ragged
from rollout._codec.spaces import layout_of
from tests.support.envs import Echo, Scripted

SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64])
FIXED = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 100, shape, dtype), SHAPES, DTYPES),
    st.builds(
        lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 2000), st.integers(-3, 3)
    ),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
GRAPH = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))


def nested(inner):
    parts = st.lists(inner, min_size=1, max_size=3)
    keyed = st.dictionaries(st.text(max_size=3), inner, min_size=1, max_size=3)
    return parts.map(spaces.Tuple) | keyed.map(spaces.Dict)


STACKED = st.recursive(FIXED, nested, max_leaves=3).map(partial(spaces.Sequence, stack=True))
SPACES = st.recursive(
    FIXED | STACKED | st.just(spaces.Text(5, charset="aé世")) | st.just(GRAPH),
    lambda inner: (
        nested(inner)
        | inner.map(spaces.Sequence)
        | st.lists(inner, min_size=1, max_size=2).map(spaces.OneOf)
    ),
    max_leaves=5,
)


def step_once(pool, actions):
    pool.recv(wait_all=True)
    pool.send(actions)
    return pool.recv(wait_all=True)


def assert_echoes(space, num_workers):
    space.seed(0)
    layout, samples = layout_of(space), [space.sample() for _ in range(3)]
    with rollout.Pool(partial(Echo, space), 3, num_workers=num_workers) as pool:
        batch = step_once(pool, layout.stack(samples))
        data = rollout.Collector(pool, lambda batch: batch.obs).collect(steps=2)
    for column in (batch.obs, batch.outcomes.next_obs):
        assert data_equivalence(layout.unstack(column, 3), samples, exact=True)
    for column in (data.obs, data.action, data.next_obs):
        assert data_equivalence(layout.unstack(column, 6), samples * 2, exact=True)


@settings(max_examples=200)
@given(SPACES)
def test_random_spaces_make_the_round_trip(space):
    assert_echoes(space, num_workers=0)


@settings(max_examples=4)
@given(st.lists(SPACES, min_size=8, max_size=8))
def test_random_spaces_make_it_between_processes(parts):
    assert_echoes(spaces.Tuple(parts), num_workers=2)


def test_batches_nest_as_the_space_does():
    space = spaces.Dict(
        points=spaces.Sequence(spaces.Box(0, 9, (2,), np.int16), stack=True),
        pair=spaces.Tuple([spaces.Discrete(4), spaces.Text(3)]),
    )
    actions = {"pair": ([3, 1], ["a", "bc"]), "points": Ragged([[1, 2], [3, 4], [5, 6]], [0, 0, 3])}
    with rollout.Pool(partial(Echo, space), 2, num_workers=1) as pool:
        obs = step_once(pool, actions).obs
    assert obs["pair"][0].tolist() == [3, 1]
    assert obs["pair"][1].tolist() == ["a", "bc"]
    assert obs["points"].offsets.tolist() == [0, 0, 3]
    assert obs["points"].values.dtype == np.int16
    assert obs["points"][1].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert obs["points"][[1, 0, 1]].offsets.tolist() == [0, 3, 3, 6]


BYTES = spaces.Box(0, 255, (2,), np.uint8)
FLOATS = spaces.Box(0, 1, (4,), np.float32)
KEYED = spaces.Dict(a=BYTES, b=spaces.Discrete(2))
MISFITS = [
    (BYTES, [0.7, 1], "expected uint8 of shape (2,), found 0.7"),
    (BYTES, np.array([1, 300]), "found 300"),
    (BYTES, np.int8([1, -1]), "found -1"),
    (BYTES, [np.nan, 1], "found nan"),
    (FLOATS, 0.5, "expected float32 of shape (4,), found float64 of shape ()"),
    (FLOATS, np.zeros((1, 4), np.float32), "found float32 of shape (1, 4)"),
    (FLOATS, np.array([np.inf, 0, 0, -1e39]), "found -1e+39, which float32 cannot hold"),
    (FLOATS, [1e39, 0, 0, 0], "found 1e+39"),
    (spaces.Box(0, 1, (1,), np.float16), np.float32([1e5]), "found 100000.0"),
    (spaces.Box(0, 1, (1,), np.float16), [70_000], "found 70000"),
    (spaces.Box(0, 1, (1,), np.int32), [2**31], "found 2147483648"),
    (FLOATS, np.zeros(4, complex), "found complex128"),
    (FLOATS, None, "found NoneType"),
    (FLOATS, ["1", "2", "3", "4"], "found list"),
    (spaces.Discrete(3), 1.5, "found 1.5"),
    (spaces.Discrete(3), 2**63, "found 9223372036854775808"),
    (spaces.Text(3), b"abc", "expected text, found bytes"),
    (KEYED, {"a": [1, 2]}, "'b' is missing"),
    (KEYED, {"a": [1, 2], "c": 0, "d": 0}, "'b' is missing"),
    (KEYED, {"a": [1, 2, 3], "b": 0}, "observation['a']: expected uint8 of shape (2,)"),
    (spaces.Tuple([BYTES, BYTES]), ([1, 2],), "expected a tuple of 2"),
    (spaces.Sequence(BYTES), 3, "expected a sequence"),
]


@pytest.mark.parametrize(("space", "obs", "message"), MISFITS)
def test_an_observation_that_does_not_fit_is_an_error_on_any_step(space, obs, message):
    envs = [partial(Scripted, script, space) for script in ([], [{}, {}, {"obs": obs}])]
    with rollout.Pool(envs, num_workers=0) as pool:
        collector = rollout.Collector(pool, lambda batch: [0] * len(batch))
        collector.collect(steps=2)
        with pytest.raises(rollout.EnvError, match="env 1 failed in step") as caught:
            collector.collect(steps=1)
    assert message in str(caught.value).partition("\n")[0]


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (FLOATS, np.full(4, 0.1), np.full(4, 0.1, np.float32)),
        (FLOATS, [1, 2, 3, 4], np.float32([1, 2, 3, 4])),  # bounds are not checked
        (FLOATS, np.arange(8, dtype=np.float32)[::2], np.float32([0, 2, 4, 6])),
        (FLOATS, np.arange(4, dtype=">f4"), np.float32([0, 1, 2, 3])),
        (spaces.Box(0, 9, (2, 2)), np.float32([[1, 2], [3, 4]]).T, np.float32([[1, 3], [2, 4]])),
        (FLOATS, [2**24 + 1, 0, 0, 0], np.float32([2**24, 0, 0, 0])),
        (FLOATS, np.array([np.inf, -np.inf, 3e38, 1e-99]), np.float32([np.inf, -np.inf, 3e38, 0])),
        (KEYED, {"a": [1, 2], "b": 0, "c": lambda: 0}, {"a": np.uint8([1, 2]), "b": np.int64(0)}),
        (KEYED, OrderedDict(c=0, b=1, a=[1, 2]), {"a": np.uint8([1, 2]), "b": np.int64(1)}),
        (BYTES, [1.0, True], np.uint8([1, 1])),
        (spaces.Discrete(3), np.int32(2), np.int64(2)),
        (KEYED, {"b": True, "a": (1, 2)}, {"a": np.uint8([1, 2]), "b": np.int64(1)}),
    ],
)
def test_other_forms_of_the_same_value_fit(space, obs, expected):
    with rollout.Pool(partial(Scripted, [{"obs": obs}], space), 1, num_workers=0) as pool:
        found = rollout._tree.take(step_once(pool, [0]).obs, 0)
    assert data_equivalence(found, expected, exact=True)


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Discrete(3), [0, 1.5], "found 1.5"),
        (spaces.Discrete(3), np.array([0, 3]), "from 0 to 2, found 3 in row 1"),
        (spaces.Discrete(3, start=1), np.array([0, 1]), "from 1 to 3, found 0"),
        (spaces.Discrete(3), [0], r"shape \(2,\), found int64 of shape \(1,\)"),
        (spaces.Discrete(3), [[0], [1]], r"found int64 of shape \(2, 1\)"),
        (spaces.MultiDiscrete([2, 5]), [[1, 4], [2, 4]], "from 0 to 1, found 2 in row 1"),
        (spaces.MultiBinary(1), [[0], [2]], "found 2"),
        (KEYED, {"a": [[1, 2], [3, 4]]}, "'b' is missing"),
        (KEYED, {"a": [[1, 2], [3, 4]], "b": [0, 2]}, r"actions\['b'\]"),
        (KEYED, {"a": [[1, 2], [3, 4]], "b": [0, 1], "c": [0, 1]}, r"found \['a', 'b', 'c'\]"),
        (KEYED, [{"a": [1, 2], "b": 0, "c": 0}] * 2, r"found \['a', 'b', 'c'\]"),
        (FLOATS, np.full((2, 4), 1e39), "float32 cannot hold"),
        (FLOATS, np.full((2, 4), 2**24 + 1), "found 16777217"),
        (spaces.Text(3), ["a", 1], "expected text, found int 1"),
        (spaces.Sequence(BYTES), Ragged(np.ones((2, 2)), [0, 2, 1]), "never fall"),
        (spaces.Sequence(BYTES), Ragged(np.ones((2, 2)), [0, 2, 9]), r"shape \(9, 2\)"),
        (spaces.Sequence(spaces.Discrete(2)), [[0], [1, 2]], "found 2"),
    ],
)
def test_actions_that_do_not_fit_send_nothing(space, actions, message):
    with rollout.Pool(partial(Echo, space), 2, num_workers=0) as pool:
        obs = pool.recv().obs
        with pytest.raises(ValueError, match=message):
            pool.send(actions)
        assert pool.in_flight == 0
        pool.send(obs)
        assert pool.recv().outcomes.step.tolist() == [1, 1]


@pytest.mark.parametrize(
    "reward",
    [
        0,
        0.5,
        np.float32(0.5),
        np.int8(-3),
        np.array(0.5),
        np.array([0.5]),
        [0.5],
        True,
        1e300,
        -np.inf,
    ],
)
def test_rewards_come_as_floats(reward):
    with rollout.Pool(partial(Scripted, [{"reward": reward}]), 1, num_workers=0) as pool:
        found = step_once(pool, [0]).outcomes.reward
    assert found.dtype == np.float64
    assert found.tolist() == np.ravel(reward).tolist()


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("reward", np.ones((2, 2))),
        ("reward", ["1", "2"]),
        ("reward", None),
        ("reward", "1"),
        ("reward", np.longdouble("1e400")),
        ("reward", np.longdouble(["-1e400"])),
        ("terminated", "no"),
        ("info", [1]),
    ],
)
def test_a_step_of_the_wrong_kind_is_an_error(part, value):
    pool = rollout.Pool(partial(Scripted, [{part: value}]), 1, num_workers=0)
    with pool, pytest.raises(rollout.EnvError, match=f"{part}: expected"):
        step_once(pool, [0])


@pytest.mark.usefixtures("start_method")
def test_rewards_of_every_form_cross_from_a_worker_until_one_changes_shape():
    rewards = [0, 0.5, np.float32(1.5), np.array(2.5), np.array([3.5]), np.ones(2)]
    with rollout.Pool(partial(Scripted, [{"reward": each} for each in rewards]), 1) as pool:
        collector = rollout.Collector(pool, lambda batch: [0])
        assert collector.collect(steps=5).reward.tolist() == [0, 0.5, 1.5, 2.5, 3.5]
        with pytest.raises(rollout.EnvError, match="reward: expected"):
            collector.collect(steps=1)


@pytest.mark.usefixtures("start_method")
def test_keys_cross_to_and_from_a_worker_by_name_and_none_may_be_missing():
    script = [{"obs": {"b": 1, "a": [3, 4]}}, {"obs": {"a": [5, 6]}}]
    with rollout.Pool(partial(Scripted, script, KEYED, KEYED), 1) as pool:
        obs = step_once(pool, {"b": [0], "a": [[1, 2]]}).obs
        (action,) = pool.get_attr("action")
        assert (obs["a"].tolist(), obs["b"].tolist()) == ([[3, 4]], [1])
        assert (action["a"].tolist(), action["b"]) == ([1, 2], 0)
        with pytest.raises(ValueError, match="'b' is missing"):
            pool.send({"a": [[1, 2]]})
        pool.send(obs)
        with pytest.raises(rollout.EnvError, match="'b' is missing"):
            pool.recv()


def test_none_is_false_for_a_flag():
    script = [{"terminated": None, "truncated": None}]
    with rollout.Pool(partial(Scripted, script), 1, num_workers=0) as pool:
        assert not step_once(pool, [0]).outcomes.episode_over.any()


@given(st.lists(st.floats() | st.floats(3.4028e38, 3.4029e38), min_size=1, max_size=40))
def test_narrowing_agrees_with_numpy_or_refuses_what_would_become_infinite(values):
    layout, row = layout_of(spaces.Box(0, 1, (len(values),))), np.array(values)
    with np.errstate(over="ignore"):
        expected = row.astype(np.float32)
    if (np.isinf(expected) != np.isinf(row)).any():
        with pytest.raises(ValueError, match="cannot hold"):
            layout.stack([row])
        with pytest.raises(ValueError, match="cannot hold"):
            layout.conform(np.stack([np.zeros_like(row), row]), 2)
    else:
        np.testing.assert_array_equal(layout.stack([row, row]), [expected] * 2)
        np.testing.assert_array_equal(layout.conform(np.stack([row, row]), 2), [expected] * 2)


def test_a_space_that_nests_too_deep_is_refused():
    space = spaces.Discrete(2)
    for _ in range(40):
        space = spaces.Tuple([space])
    with pytest.raises(rollout.EnvError, match="32 levels"):
        rollout.Pool(partial(Echo, space), 1, num_workers=0)


def test_envs_may_list_the_same_keys_in_other_orders():
    class Sided(gymnasium.Env):
        def __init__(self, keys):
            parts = [(key, spaces.Discrete(9)) for key in keys]
            self.observation_space = self.action_space = spaces.Dict(parts)

        def reset(self, *, seed=None, options=None):
            return {"left": 1, "right": 2}, {}

        def step(self, action):
            return action, float(action["left"]), False, False, {}

    orders = ("right", "left"), ("left", "right")
    with rollout.Pool([lambda keys=keys: Sided(keys) for keys in orders], num_workers=2) as pool:
        obs = pool.recv(wait_all=True).obs
        assert list(obs) == list(pool.observation_space)
        assert obs["left"].tolist() == [1, 1]
        pool.send({"left": [3, 4], "right": [5, 6]})
        assert pool.recv(wait_all=True).outcomes.reward.tolist() == [3, 4]
