"""`global_state=True`, against a plain serial loop."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from mpe2 import simple_spread_v4, simple_tag_v4

import rollout
from tests.support.rollouts import assert_same, store

spread = partial(simple_spread_v4.parallel_env, max_cycles=4)


def policy(batch):
    return rollout.Act((batch.step + batch.agent) % 5, {"seen": batch.global_state})


def serial(seed, steps):
    """The state before and after each step."""
    env, pairs = spread(), []
    env.reset(seed=seed)
    for t in range(steps):
        before = env.state()
        env.step({name: (t % 4 + place) % 5 for place, name in enumerate(env.agents)})
        pairs.append((before, env.state()))
        if not env.agents:
            env.reset()
    return np.array(pairs)


@pytest.fixture(scope="module")
def calls():
    with rollout.Pool(spread, 2, seed=[1, 2], global_state=True) as pool:
        assert pool.state_space.shape == (54,)
        collector = rollout.Collector(pool, policy)
        return [collector.collect(steps=steps) for steps in (6, 4)]


def test_each_row_has_its_envs_state_also_at_truncations(calls):
    data = rollout.concat(calls)
    expected = np.array([serial(seed, 10) for seed in (1, 2)])[data.env_id, data.t]
    assert data.truncated.any()
    assert (data.global_state == expected[:, 0]).all()
    assert (data.extras["seen"] == expected[:, 0]).all()
    assert (data.next_global_state == expected[:, 1]).all()
    for rows in (slice(None), np.random.default_rng(0).permutation(len(data))[:20], []):
        part, states = data[rows], expected[rows]
        assert np.array_equal(part.global_state, states[:, 0])
        assert np.array_equal(part.bootstrap.global_state, states[part.bootstrap_rows, 1])


def test_a_state_is_stored_once_also_in_pickles_and_datasets(calls, tmp_path):
    store(tmp_path, [calls[0], calls[0][:0]])
    stored, empty = rollout.load(tmp_path)
    assert empty.global_state.shape == (0, 54)
    for data in (calls[0], stored, pickle.loads(pickle.dumps(calls[0]))):
        assert len(data.global_states.values) == 2 * (6 + 2)  # and one for each of two ends
        assert_same(data.next_global_state, calls[0].next_global_state)
        assert "global_state" not in data.__getstate__()


def test_an_edit_is_carried_and_changes_no_other_column(calls, tmp_path):
    data, original = calls[0][:], calls[0][:]
    data.global_state *= 2
    store(tmp_path, [data])
    joined = rollout.concat([data, calls[1]])[: len(data)]
    for each in (data[:], joined, *rollout.load(tmp_path), data.map_obs(abs)):
        assert (each.global_state == 2 * original.global_state).all()
        assert (each.next_global_state == original.next_global_state).all()


def test_roles_outcomes_and_cuts_have_it():
    options = {"roles": lambda env_id, name: name[:3], "num_workers": 0, "global_state": True}
    with rollout.Pool(simple_tag_v4.parallel_env, 1, **options) as pool:
        pool.send({role: [1] * len(batch) for role, batch in pool.recv().items()})
        batches, [state] = pool.recv(), pool.call("state")
        pool.reset()
        assert (pool.recv()["age"].cut.global_state == state).all()
    for batch in batches.values():
        assert (batch.global_state == state).all()
        assert (batch.outcomes.next_global_state == state).all()


def test_without_it_the_columns_are_none(calls):
    with rollout.Pool(spread, 1, num_workers=0) as pool:
        assert pool.state_space is pool.recv().global_state is None
        data = rollout.Collector(pool, lambda batch: batch.agent).collect(steps=2)
    assert data.global_state is data[:2].next_global_state is data.bootstrap.global_state is None
    data.extras["seen"] = np.zeros((len(data), 54))
    with pytest.raises(ValueError, match="global state in every rollout or none"):
        rollout.concat([data, calls[0]])


def with_space(shape):
    env = spread()
    env.state_space = spaces.Box(-1, 1, shape)
    return env


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        (["CartPole-v1"], r"expected an env with state\(\) and a state_space"),
        ([partial(CartPoleVectorEnv, 2)], "hosted vector env has no global state"),
        ([partial(with_space, (3,))], r"state\(\): expected float32 of shape \(3,\)"),
        ([spread, partial(with_space, (54,))], "state spaces differ"),
    ],
)
def test_a_state_that_is_absent_or_does_not_fit_is_an_error(envs, message):
    with pytest.raises(rollout.EnvError, match=message):
        rollout.Pool(envs, num_workers=0, global_state=True)
