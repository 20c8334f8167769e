"""Rewards with several parts, against a plain serial loop."""

import itertools
from functools import partial

import gymnasium
import mo_gymnasium
import numpy as np
import pytest
from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

import rollout
from rollout import _tree as tree
from rollout.adapters.gymnasium import VectorEnv
from rollout.runs.random_policy import policy_for
from tests.support.rollouts import assert_same, store

treasure = partial(mo_gymnasium.make, "deep-sea-treasure-v0")


def by_id(name, **keywords):
    return partial(gymnasium.make, name, disable_env_checker=True, **keywords)


@pytest.mark.parametrize(
    "make",
    [
        treasure,
        by_id("lbforaging:Foraging-5x5-2p-1f-v3"),
        by_id("rware:rware-tiny-2ag-v2", max_steps=30),
    ],
    ids=["mo-gymnasium", "lbforaging", "rware"],
)
def test_rewards_and_returns_have_a_column_for_each_part(make, tmp_path):
    with rollout.Pool(make, 1, num_workers=0, seed=[3]) as pool:
        both = pool.observation_space, pool.action_space
        collector = rollout.Collector(pool, policy_for(*both, 0))
        parts = [collector.collect(steps=steps) for steps in (5, 95)]
        assert collector.evaluate(2).returns.shape == (2, 2)
    store(tmp_path, parts, both=both)
    assert_same(list(rollout.load(tmp_path)), parts)
    data, env, total, returns = rollout.concat(parts), make(), 0, []
    env.reset(seed=3)
    for row in range(100):
        _, reward, terminated, truncated, _ = env.step(tree.take(data.action, row))
        assert data.reward[row].tolist() == list(reward)
        total = total + np.array(reward, float)
        if terminated or truncated:
            returns.append(total)
            total, _ = 0, env.reset()
    assert len(returns) > 1
    assert np.array_equal(data.episodes.returns, returns)


def test_the_gymnasium_replacement_gives_what_mo_gymnasiums_vector_env_does():
    ours, theirs = VectorEnv([treasure] * 2, num_workers=1), MOSyncVectorEnv([treasure] * 2)
    ours.reset(seed=0), theirs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(4, size=(30, 2)):
        for found, expected in zip(ours.step(actions)[:4], theirs.step(actions), strict=False):
            assert np.array_equal(found, expected)
    ours.close()


def test_a_hosted_vector_env_may_have_them():
    with rollout.Pool(lambda: MOSyncVectorEnv([treasure] * 2), 1, num_workers=0) as pool:
        data = rollout.Collector(pool, lambda batch: [1] * len(batch)).collect(steps=1)
    assert np.allclose(data.reward, [[0.7, -1]] * 2)


def paying(*rewards):
    script = itertools.cycle(rewards)
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: next(script))


def test_a_plain_zero_stands_for_zeros():
    with rollout.Pool(partial(paying, 0, [1, 2], 0.0, (3, 4)), 1) as pool:
        data = rollout.Collector(pool, lambda batch: [0]).collect(steps=4)
        assert pool.waiting().outcomes.returns.shape == (0, 2)
    assert data.reward.tolist() == [[0, 0], [1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize("apart", [False, True], ids=["in one env", "in two workers"])
@pytest.mark.parametrize("other", [1.0, [1, 2, 3]])
def test_a_reward_of_another_size_is_an_error(other, apart):
    envs = [partial(paying, [1, 2]), partial(paying, other)]
    pool = rollout.Pool(envs if apart else [partial(paying, [1, 2], other)], num_workers=2)
    with pool, pytest.raises(rollout.EnvError, match=r"reward: expected .* as before, found"):
        rollout.Collector(pool, lambda batch: [0] * len(batch)).collect(steps=2)
