"""GAE and V-trace equal their definitions, summed along each life."""

import numpy as np
import pytest

import rollout
from rollout import vtrace
from tests.support.agents import Churn
from tests.support.envs import zeros
from tests.support.rollouts import numbered


@pytest.fixture(scope="module")
def churn():
    with rollout.Pool(Churn, num_envs=3, num_workers=0, seed=0) as pool:
        return rollout.Collector(pool, zeros).collect(steps=12)


def by_definition(data, rewards, values, next_values, gamma, rho, c):
    """Equation 1 of the IMPALA paper, which with `rho = 1` and `c = lam` is GAE."""
    row_of = {key: row for row, key in enumerate(zip(data.life, data.step, strict=True))}
    following = [row_of.get((life, step + 1)) for life, step in row_of]
    targets, advantages = values.copy(), values.copy()
    for first in range(len(data)):
        row, weight = first, 1
        while row is not None:
            future = 0 if data.terminated[row] else next_values[row]
            targets[first] += weight * rho[row] * (rewards[row] + gamma * future - values[row])
            row, weight = following[row], weight * gamma * c[row]
    for row, after in enumerate(following):
        future = next_values[row] * ~data.terminated[row] if after is None else targets[after]
        advantages[row] = rho[row] * (rewards[row] + gamma * future - values[row])
    return advantages, targets


@pytest.mark.parametrize("seed", range(12))
def test_any_selection_of_many_agents_rows(churn, seed):
    random = np.random.default_rng(seed)
    data = churn[random.permutation(len(churn))[: random.integers(30, 200)]] if seed else churn
    shape = [(), (1,), (3,)][seed % 3]
    weights, rewards = random.normal(size=(3, *shape)), random.normal(size=(len(data), *shape))
    given = {"rewards": rewards}
    if seed % 3 == 1 or seed > 8:
        data.reward, given = rewards, {}
    values, next_values = data.obs @ weights, data.next_obs @ weights
    both = data, values, data.bootstrap.obs @ weights
    gamma, lam, rho_max, c_max = random.random(4) * [1, 1, 2, 2]
    log_ratios, ones = random.normal(size=len(data)), np.ones(len(data))

    _, returns = by_definition(data, rewards, values, next_values, gamma, ones, lam * ones)
    found = rollout.gae(*both, gamma, lam, **given)
    np.testing.assert_allclose(found, (returns - values, returns), atol=1e-9)

    rho, c = np.minimum(np.exp(log_ratios), [[rho_max], [c_max]])
    expected = by_definition(data, rewards, values, next_values, gamma, rho, lam * c)
    found = vtrace(*both, log_ratios, gamma, lam, rho_max=rho_max, c_max=c_max, **given)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("nothing", [[], np.empty(0), np.empty((0, 1)), np.empty((0, 2))])
def test_an_empty_bootstrap_and_an_empty_rollout(nothing):
    data, values = numbered(1), np.zeros((3, 2), np.float32)
    advantages, _ = rollout.gae(data, values, nothing, 1, 1, rewards=np.ones((3, 2)))
    assert (advantages.dtype, advantages.tolist()) == (np.float32, [[3, 3], [2, 2], [1, 1]])
    _, targets = vtrace(data, values[:, :1], nothing, [1e9, 0, -np.inf], 1)
    assert targets.tolist() == [2, 1, 0]
    assert vtrace(data[:0], nothing, nothing, nothing)[0].shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(2)}, r"rewards of shape \(3,\), found \(2,\)"),
        ({"rewards": np.ones((3, 3))}, r"values of shape \(3, 3\), found \(3,\)"),
        ({"values": np.ones((3, 3))}, r"values of shape \(3,\)"),
        ({"bootstrap_values": [1]}, r"bootstrap_values of shape \(0,\)"),
        ({"log_ratios": np.ones((3, 2))}, r"log_ratios of shape \(3,\)"),
        ({"rho_max": -1}, "rho_max"),
        ({"gamma": np.nan}, "gamma"),
    ],
)
def test_bad_input(changes, message):
    good = {"values": np.ones(3), "bootstrap_values": [], "log_ratios": np.ones(3)}
    with pytest.raises(ValueError, match=message):
        vtrace(numbered(1), **good | changes)
