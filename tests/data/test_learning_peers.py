"""The estimators and the replay buffer agree with SB3's and TorchRL's."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout import Replay, vtrace
from tests.support.envs import atari, zeros
from tests.support.replay import Random, calls, check

pytestmark = pytest.mark.late

ENVS, STEPS = 3, 40


@pytest.fixture(scope="module")
def parts():
    return calls(Random, [1] * STEPS, envs=ENVS)


def value(obs):
    return obs @ np.float32([1, -2, 3])


def test_gae_is_sb3s(parts):
    import torch
    from stable_baselines3.common.buffers import RolloutBuffer

    env = Random()
    sb3 = RolloutBuffer(STEPS, env.observation_space, env.action_space, "cpu", 0.8, 0.9, ENVS)
    done = np.ones(ENVS, bool)
    for data in parts:
        # SB3's algorithms add the value after a truncation to the reward.
        reward = data.reward + 0.9 * value(data.next_obs) * (data.truncated & ~data.terminated)
        sb3.add(data.obs, data.action, reward, done, torch.tensor(value(data.obs)), torch.zeros(3))
        done = data.terminated | data.truncated
    sb3.compute_returns_and_advantage(torch.tensor(value(parts[-1].next_obs)), done)
    data = rollout.concat(parts)
    found = rollout.gae(data, value(data.obs), value(data.bootstrap.obs), 0.9, 0.8)
    np.testing.assert_allclose(found, (sb3.advantages.ravel(), sb3.returns.ravel()), atol=1e-5)


@pytest.mark.parametrize(("rho_max", "c_max"), [(1.0, 1.0), (2.0, 0.5)])
def test_vtrace_is_torchrls(parts, rho_max, c_max):
    import torch
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    data = rollout.concat(parts)
    values, log_ratios = value(data.obs), np.random.default_rng(0).normal(size=len(data))
    columns = log_ratios, 0 * log_ratios, values, value(data.next_obs), data.reward
    columns += data.terminated | data.truncated, data.terminated
    by_env = [torch.tensor(column).reshape(STEPS, ENVS, 1).swapaxes(0, 1) for column in columns]
    expected = vtrace_advantage_estimate(0.9, *by_env, rho_max, c_max)
    found = vtrace(
        data, values, value(data.bootstrap.obs), log_ratios, 0.9, rho_max=rho_max, c_max=c_max
    )
    np.testing.assert_allclose(found, [each.swapaxes(0, 1).ravel() for each in expected], atol=1e-5)


@pytest.mark.parametrize("n_step", [1, 3, 6])
def test_n_step_samples_are_sb3s(parts, n_step):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    env, capacity = Random(), 17 * ENVS
    ours = Replay(capacity, n_step=n_step, gamma=0.9, seed=0)
    sb3 = NStepReplayBuffer(
        capacity, env.observation_space, env.action_space, "cpu", ENVS, n_steps=n_step, gamma=0.9
    )
    for data in parts:
        infos = [{"TimeLimit.truncated": cut} for cut in data.truncated & ~data.terminated]
        done = data.terminated | data.truncated
        sb3.add(data.obs, data.next_obs, data.action, data.reward, done, infos)
        ours.add(data)
    np.random.seed(0)
    theirs = sb3.sample(2000)
    discount = theirs.discounts * (1 - theirs.dones)
    expected = (
        theirs.observations,
        theirs.actions,
        theirs.rewards,
        theirs.next_observations,
        discount,
    )
    tables = [np.unique(np.column_stack(each), axis=0) for each in (ours.sample(2000), expected)]
    assert len(tables[0]) == capacity
    np.testing.assert_allclose(*tables, atol=1e-5)


def sb3_stacks(order):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    frames = partial(Random, spaces.Box(0, 255, (4, 8, 1), np.uint8))
    return VecFrameStack(DummyVecEnv([frames] * 2), 4, order)


@pytest.mark.parametrize("env", [partial(sb3_stacks, "last"), partial(sb3_stacks, "first"), atari])
def test_real_frame_stacks(env):
    with rollout.Pool([env], num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, zeros)
        check([collector.collect(steps=steps) for steps in (9, 11)], capacity=12, frame_stack=4)
