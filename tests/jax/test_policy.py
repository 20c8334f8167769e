import pickle
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout import Act, Batch, Misfit, Ragged
from rollout.actors.noise import reseed
from rollout.jax import Policy
from tests.support.agents import Churn
from tests.support.envs import Noisy, Scripted


def batch_of(obs, rows=None):
    return Batch.of(env_id=np.arange(len(obs) if rows is None else rows), obs=obs, state=None)


def noise(params, key, obs):
    return params["scale"] * jax.random.uniform(key, (len(obs),))


@pytest.mark.parametrize("first", [1, 100])
def test_any_batch_sizes_and_new_weights_compile_a_handful_of_times(first):
    shapes = []

    def act(params, key, obs):
        shapes.append(obs.shape)
        return params * obs

    policy = Policy(act, jnp.float32(0))
    for rows in [first, *range(101)]:
        policy.set_weights(np.float32(rows) if rows % 2 else jnp.float32(rows))
        obs = np.arange(rows, dtype=np.float32)
        assert policy(batch_of(obs)).tolist() == (rows * obs).tolist()
    assert len(shapes) <= 5


def test_a_seed_repeats_an_ordered_run_and_samples_have_the_right_distribution():
    def act(params, key, obs):
        action = jax.random.bernoulli(key, params, obs["n"][0].shape)
        return Act(action.astype(int), {"x": obs["x"]})

    with rollout.Pool(Noisy, 8, num_workers=1, ordered=True) as pool:

        def run(seed):
            pool.reset(seed=0)
            policy = Policy(act, 0.3, seed)
            return rollout.Collector(pool, policy).collect(steps=60)

        data = run(1)
        assert (data.action == run(1).action).all()
    assert (data.extras["x"] == data.obs["x"]).all()
    assert abs(data.action.mean() - 0.3) < 0.07


class Memory(NamedTuple):
    total: Any


def test_state_follows_each_life():
    def act(params, key, obs, state):
        before = jnp.zeros(len(obs)) if state is None else state.total
        extras = {"before": before, "half": obs[:, 1].astype(jnp.bfloat16)}
        return Act(jnp.zeros(len(obs), int), extras, Memory(before + params))

    with rollout.Pool(Churn, 4, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, Policy(act, 2.0))
        data = rollout.concat([collector.collect(steps=9), collector.collect(total=30)])
    assert (data.extras["before"] == 2 * data.step).all()
    assert data.extras["half"].dtype == np.float32
    assert (collector.policy(data.bootstrap).extras["before"] == 2 * data.bootstrap.step).all()


def test_ragged_observations_and_results_lose_their_padding():
    shapes = set()

    def act(params, key, obs):
        items = obs["items"]
        shapes.add((len(items), len(items.values)))
        row = (items.offsets[1:] <= jnp.arange(len(items.values))[:, None]).sum(1)
        sums = jax.ops.segment_sum(items.values, row, num_segments=len(items))
        return Act(Ragged(2 * items.values, items.offsets), {"sums": sums})

    rng, policy = np.random.default_rng(0), Policy(act, None)
    for rows in [32, 0, *rng.integers(9, 33, 60)]:
        lengths = rng.integers(0, 7, rows)
        items = Ragged.from_lengths(rng.integers(9, size=lengths.sum()), lengths)
        result = policy(batch_of({"items": items, "mission": np.full(rows, "go", object)}, rows))
        assert [row.tolist() for row in result.action] == [(2 * row).tolist() for row in items]
        assert len(result.action.values) == len(items.values)
        assert result.extras["sums"].tolist() == [row.sum() for row in items]
    assert len(shapes) <= 5


def test_info_keys_are_keywords():
    script = [{"info": {"choice": 2}}] * 3
    policy = Policy(lambda params, key, obs, choice: choice, {}, info_keys={"choice": 1})
    with rollout.Pool(partial(Scripted, script, spaces.Discrete(2)), 1, num_workers=0) as pool:
        assert rollout.Collector(pool, policy).collect(steps=3).action.tolist() == [1, 2, 2]


def test_a_pickled_policy_goes_on_and_an_actors_copy_has_keys_of_its_own():
    policy, batch = Policy(lambda *a: noise(*a), {"scale": 1.0}), batch_of(np.zeros(4))
    first = policy(batch)
    same, actors = (pickle.loads(pickle.dumps(policy)) for _ in range(2))
    reseed(actors, np.random.SeedSequence(0))
    second = policy(batch)
    assert (same(batch) == second).all()
    assert len({*first, *second, *actors(batch)}) == 12


def test_weights_are_copied_and_checked():
    weights = {"scale": np.ones(256, np.float32)}
    policy = Policy(noise, weights)
    weights["scale"][:] = 2
    policy.get_weights()["scale"][:] = 3
    with pytest.raises(ValueError, match=r"\(256,\).*\(2,\)"):
        policy.params = {"scale": np.ones(2)}
    assert (policy.get_weights()["scale"] == 1).all()


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"act\(params, key, obs\).*found act\(obs\)"):
        Policy(lambda obs: obs, None)
    with pytest.raises(Misfit, match="extras: expected 3 rows"):
        Policy(lambda p, key, obs: Act(obs, {"mean": obs.mean()}), None)(batch_of(np.zeros(3)))
