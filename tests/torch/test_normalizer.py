import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import rollout
import rollout.onnx
from rollout.torch import Normalizer, Policy, export, to_numpy, to_tensors
from tests.data.test_normalising import NESTED, box, continuous_leaves, nested_rollout
from tests.support.envs import zeros
from tests.support.rollouts import assert_same

pytestmark = pytest.mark.late


def test_it_agrees_with_the_numpy_normaliser_and_no_mode_updates_it():
    data, module, plain = nested_rollout(), Normalizer(NESTED), rollout.Normalizer(NESTED)
    module.update(to_tensors(data.obs))
    module.train()(to_tensors(data.obs))
    plain.update(data)
    assert {name: value.tolist() for name, value in module.state_dict().items()} == (
        plain.state_dict()
    )
    plain.load_state_dict(module.state_dict())
    found, expected = to_numpy(module(to_tensors(data.obs))), plain(data.obs)
    for pair in zip(continuous_leaves(found), continuous_leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)
    assert_same(pickle.loads(pickle.dumps(module))(data.obs), expected)


def test_a_narrow_network_keeps_exact_statistics():
    network = nn.Sequential(Normalizer(box(1)), nn.Linear(1, 1))
    network[0].update(np.array([[1000.001], [3000.002]]))
    before = Policy(network).get_weights()["0.var"]
    assert network.half()(torch.full((1, 1), 3000.0).half()).dtype == torch.float16
    assert_same(Policy(network).get_weights()["0.var"], before)


def test_the_statistics_travel_with_the_weights():
    with rollout.Pool("Pendulum-v1", 2, num_workers=0, seed=0) as pool:
        learner, actor = (
            nn.Sequential(Normalizer(pool.observation_space), nn.Linear(3, 1)) for _ in range(2)
        )
        collector = rollout.Collector(pool, Policy(actor))
        for _ in range(3):
            collector.policy.set_weights(Policy(learner).get_weights())
            data = collector.collect(steps=9)
            expected = learner(to_tensors(data.obs)).detach()
            np.testing.assert_allclose(data.action, expected, atol=1e-5)
            learner[0].update(data)


def test_both_agree_with_vec_normalize():
    def make():
        return gym.make("CartPole-v1", max_episode_steps=9)  # some terminate, some are truncated

    peer = VecNormalize(DummyVecEnv([make] * 4), gamma=0.9)
    peer.seed(0)
    peer.reset()
    normalizer, scaler = Normalizer(peer.observation_space), rollout.RewardScaler(0.9)
    with rollout.Pool(make, 4, num_workers=0) as pool:
        pool.reset(seed=[0, 1, 2, 3])
        collector = rollout.Collector(pool, zeros)
        for _ in range(10):
            data = collector.collect(steps=7)
            normalizer.update(data)
            scaler.update(data)
            rewards = [peer.step(np.zeros(4, int))[1] for _ in range(7)]
            np.testing.assert_allclose(scaler(data)[-4:], rewards[-1], rtol=1e-4)
    normalizer.update(peer.get_original_obs())
    np.testing.assert_allclose(normalizer(data.obs), peer.normalize_obs(data.obs), atol=1e-3)


def test_compiled_and_exported_policies_have_the_present_statistics(tmp_path):
    with rollout.Pool("Pendulum-v1", 2, num_workers=0, seed=0) as pool:
        network = nn.Sequential(Normalizer(pool.observation_space), nn.Linear(3, 1))
        compiled = Policy(network, compile=True)
        for exported in (False, False, True):
            if exported:
                export(compiled, tmp_path / "agent.onnx", pool.observation_space)
            policy = rollout.onnx.Policy(tmp_path / "agent.onnx") if exported else compiled
            data = rollout.Collector(pool, policy).collect(steps=9)
            expected = network(to_tensors(data.obs)).detach()
            np.testing.assert_allclose(data.action, expected, atol=1e-5)
            network[0].update(data)
