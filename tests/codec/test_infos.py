"""Infos, probes, metrics and Python objects."""

import pickle
import threading
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rollout
from rollout._codec.values import dump, load
from rollout._data.batch import Infos
from tests.support.envs import Counter, Echo, Scripted

ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.fractions(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@dataclass
class Point:
    x: int


def outcomes_of(infos, num_workers=1):
    """One step of an env for each info."""
    with rollout.Pool(
        [partial(Scripted, [{"info": i}]) for i in infos], num_workers=num_workers
    ) as pool:
        pool.send([0] * len(pool.recv(wait_all=True)))
        return pool.recv(wait_all=True)


@given(VALUES)
def test_any_value_keeps_its_type_and_content(value):
    with np.printoptions(floatmode="unique"):
        assert repr(load(dump(value))) == repr(pickle.loads(pickle.dumps(value, 5)))


def test_a_value_that_holds_itself_arrives():
    loop = [1]
    loop.append(loop)
    assert load(dump(loop))[1][1][1][1][1][1][1][1][1][0] == 1


@pytest.mark.usefixtures("start_method")
def test_one_key_may_hold_anything_in_turn():
    values = [
        0,
        0.5,
        None,
        np.arange(2),
        np.arange(3.0),
        np.full(10_000_000, 7, np.uint8),
        Point(1),
    ]
    script = [{"info": {"key": value}} for value in values] + [{}]
    with rollout.Pool([partial(Scripted, s) for s in ([], script)]) as pool:
        pool.recv(wait_all=True)
        seen = []
        for _ in script:
            pool.send([0, 0])
            seen.append(pool.recv(wait_all=True).outcomes)
    assert all(outcomes.infos[0] == {} for outcomes in seen)
    assert seen[-1].infos[1] == {}
    for outcomes, value in zip(seen, values, strict=False):
        assert type(outcomes.infos[1]["key"]) is type(value)
        np.testing.assert_array_equal(outcomes.infos[1]["key"], value)


def test_an_unpicklable_value_names_its_env_and_key():
    with pytest.raises(
        rollout.EnvError, match=r"env 1 .* info\['a'\]\['lock'\]: a lock cannot be pickled"
    ):
        outcomes_of([{}, {"a": {"lock": threading.Lock()}}], num_workers=0)


@pytest.mark.parametrize(
    ("values", "default", "expected"),
    [
        ([1, 0.7], None, np.array([1, 0.7])),
        ([1, ...], -1, np.array([1, -1])),
        ([np.int8([1, 0]), ...], np.int8([1, 1]), np.int8([[1, 0], [1, 1]])),
        ([np.array([True, False]), ...], True, np.array([[True, False], [True, True]])),
        ([1, "1"], None, np.array([1, "1"], object)),
        ([0, ...], None, np.array([0, None])),
        ([2**53 + 1, 0.5], None, np.array([2**53 + 1, 0.5], object)),
    ],
)
def test_a_column_keeps_every_value(values, default, expected):
    infos = Infos.of([{"other": 0} if value is ... else {"key": value} for value in values])
    column = infos.column("key", default=default)
    assert (column.dtype, column.tolist()) == (expected.dtype, expected.tolist())


def test_a_column_needs_a_default_for_an_absent_key():
    with pytest.raises(KeyError, match="row 1 has no 'key'"):
        Infos.of([{"key": 0}, {}]).column("key")


@pytest.mark.usefixtures("start_method")
def test_an_env_that_reuses_its_array_and_info_keeps_its_final_values():
    class Thrifty(Counter):
        def __init__(self):
            self.obs, self.info = np.zeros(1, np.float32), {}

        def reset(self, *, seed=None, options=None):
            self.obs[0] = self.info["count"] = 0
            return self.obs, self.info

        def step(self, action):
            self.obs[0] = self.info["count"] = 5
            return self.obs, 0, True, False, self.info

    with rollout.Pool(Thrifty, 1) as pool:
        pool.send([0] * len(pool.recv()))
        batch = pool.recv()
    assert (batch.outcomes.next_obs.tolist(), batch.outcomes.infos[0]) == ([[5]], {"count": 5})
    assert (batch.obs.tolist(), batch.infos[0]) == ([[0]], {"count": 0})


def test_metrics_merge():
    infos = [
        {"metrics": {"a": 1, "b": (2, 5.0, 1.0, 4.0), "c": "text"}},
        {"metrics": {"a": np.float32(3)}},
        {},
    ]
    assert outcomes_of(infos).metrics == {"a": (2, 4, 1, 3), "b": (2, 5, 1, 4)}


def test_probes_run_after_each_step_and_reset():
    with rollout.Pool([partial(Counter, 1), Counter], probe=lambda env: Point(env.count)) as pool:
        assert pool.recv(wait_all=True).probes == {0: Point(0), 1: Point(0)}
        pool.send([0, 0])
        batch = pool.recv(wait_all=True)
    assert batch.outcomes.probes == {0: Point(1), 1: Point(1)}
    assert batch.probes == {0: Point(0), 1: Point(1)}


def test_a_registered_codec_carries_what_pickle_cannot(monkeypatch):
    class Handle:
        def __init__(self, number):
            self.number, self.lock = number, threading.Lock()

    class Handles(gym.Space):
        def sample(self):
            return Handle(0)

    monkeypatch.setattr(rollout._codec.codecs, "registered", {})
    rollout.register_codec(Handle, lambda h: bytes([h.number]), lambda data: Handle(data[0]))
    with rollout.Pool(
        partial(Echo, gym.spaces.Dict(it=Handles(), n=Counter.action_space)), 2
    ) as pool:
        pool.recv(wait_all=True)
        pool.send({"it": [Handle(7), [Handle(8)]], "n": [1, 2]})
        obs = pool.recv(wait_all=True).obs
    assert (obs["it"][0].number, obs["it"][1][0].number, obs["n"].dtype) == (7, 8, np.int64)


def test_keys_that_differ_only_in_the_middle_stay_apart():
    infos = [{"a1z": 1, "a2z": 2, "aéz": 3, "": 4, b"a1z": 5}, {"a2z": 6, "a1z": 7, "a\0z": 8}]
    assert list(Infos.of(infos)) == infos
