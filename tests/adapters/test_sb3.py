from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

import rollout
from rollout.adapters.sb3 import VecEnv
from tests.support.adapter_envs import (
    Masked,
    Random,
    Troubled,
    any_spaces,
    array_spaces,
    assert_same,
    info_keys,
    nested,
)
from tests.support.envs import Counter, Scripted


def build(env_fns, num_workers=0, **keywords):
    return closing(VecEnv(env_fns, num_workers=num_workers, **keywords))


def check_against_dummy(data, num_workers):
    draw = data.draw
    observed = draw(array_spaces | nested(array_spaces))  # SB3 nests no deeper
    env_fn = partial(Random, observed, draw(any_spaces), draw(info_keys), draw(st.floats(0, 0.6)))
    env_fns = [env_fn] * draw(st.integers(1, 5))
    seed = draw(st.integers(0, 2**40))
    rng = np.random.default_rng(seed)
    oracle = DummyVecEnv(env_fns)
    with build(env_fns, num_workers) as envs:

        def both(method, *args):
            assert_same(getattr(envs, method)(*args), getattr(oracle, method)(*args))
            assert_same(envs.reset_infos, oracle.reset_infos)

        assert envs.observation_space == oracle.observation_space
        assert envs.action_space == oracle.action_space
        both("seed", seed)
        both("reset")
        envs.action_space.seed(seed)
        for _ in range(20):
            if rng.random() < 0.2:
                both(
                    "set_options",
                    [{"level": env} if env % 2 else {} for env in range(len(env_fns))],
                )
                both("seed", int(rng.integers(99)))
            both("step", [envs.action_space.sample() for _ in env_fns])
            if rng.random() < 0.2:
                both("reset")
        both("get_attr", "calls")


@settings(max_examples=100)
@given(st.data())
def test_equals_dummy_vec_env(data):
    check_against_dummy(data, num_workers=0)


@settings(max_examples=8)
@given(st.data())
def test_equals_dummy_vec_env_in_processes(data):
    check_against_dummy(data, num_workers=2)


@pytest.mark.parametrize(("env_id", "normalize"), [("CartPole-v1", False), ("Pendulum-v1", True)])
def test_ppo_learns_the_same_weights_as_on_dummy_vec_env(env_id, normalize):
    def train(kind):
        envs = kind([partial(gym.make, env_id, max_episode_steps=20)] * 3)
        with closing(VecNormalize(envs) if normalize else envs) as envs:
            model = PPO("MlpPolicy", envs, n_steps=32, batch_size=48, n_epochs=2, seed=3)
            before = model.policy.parameters_to_vector()
            after = model.learn(3 * 96).policy.parameters_to_vector()
        assert (before != after).any()
        return after

    torch.set_num_threads(1)
    assert_same(train(VecEnv), train(DummyVecEnv))


def test_maskable_ppo_takes_only_allowed_actions():
    with closing(VecMonitor(VecEnv([Masked] * 3))) as envs:
        model = MaskablePPO("MlpPolicy", envs, n_steps=32, batch_size=48, n_epochs=1, seed=0)
        model.learn(192)
    assert model.ep_info_buffer
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)


def test_make_vec_env_and_evaluate_policy():
    def evaluate(kind, **keywords):
        envs = make_vec_env("CartPole-v1", 2, seed=0, vec_env_cls=kind, vec_env_kwargs=keywords)
        with closing(envs):
            assert envs.env_is_wrapped(Monitor) == [True, True]
            model = PPO("MlpPolicy", envs, seed=0)
            return evaluate_policy(model, envs, 4, return_episode_rewards=True), envs.render()

    assert_same(evaluate(VecEnv, num_workers=1), evaluate(DummyVecEnv))


def test_spawned_workers_import_neither_torch_nor_sb3():
    with build(
        [Troubled, lambda: gym.wrappers.TimeLimit(Troubled(), 1)], 1, start_method="spawn"
    ) as envs:
        envs.reset()
        envs.step([0, 0])
        envs.set_attr("x", 1)
        assert envs.has_attr("x")
        assert envs.env_is_wrapped(Monitor) == [False, False]
        assert envs.env_is_wrapped(gym.Wrapper) == [False, True]
        assert envs.env_method("imported") == [set(), set()]


def test_attributes():
    with build([lambda: gym.Wrapper(Troubled())] * 3, 2) as envs:
        assert envs.has_attr("unpicklable")
        assert not envs.has_attr("missing")
        assert envs.env_method("bump", by=2, indices=[-1, 0]) == [2, 2]
        envs.set_attr("bumps", 9, indices=np.int64(1))
        assert envs.get_attr("bumps") == [2, 9, 2]
        assert envs.get_attr("unwrapped.bumps") == [2, 0, 2]  # only the wrapper was set
        assert envs.get_attr("settings.physics.gravity", -3) == [9.8]
        assert envs.get_attr("bumps", []) == []
        envs.set_attr(["unwrapped", "bumps"], 5, indices=1)
        assert envs.get_attr(("unwrapped", "bumps")) == [2, 5, 2]
        assert envs.env_method(("unwrapped", "bump"), indices=1) == [6]
        assert envs.has_attr(["settings", "physics"])
        assert not envs.has_attr(("settings", "missing"))
        for path in (), ("settings", 0), None:
            with pytest.raises(TypeError, match="a tuple or list of names"):
                envs.get_attr(path)
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        with pytest.raises(IndexError, match="from -3 to 2, found 3"):
            envs.get_attr("bumps", 3)
        with pytest.warns(UserWarning, match="render_mode"):
            assert envs.get_images() == [None] * 3

        envs.reset()
        envs.get_attr_async("count")
        with pytest.raises(rollout.UsageError, match="pending"):
            envs.get_attr_async("count")
        assert envs.step([0, 0, 0])[0].tolist() == [1, 1, 1]
        assert envs.get_attr_wait() == [0, 0, 0]
        with pytest.raises(rollout.UsageError, match="nothing is pending"):
            envs.get_attr_wait()


def test_results_belong_to_the_caller():
    with build([partial(Counter, 2)] * 2, 1) as envs:
        envs.reset()
        obs, rewards, _, infos = envs.step([0, 0])
        rewards += 5
        assert infos[0] is not infos[1]
        assert envs.step([0, 0])[1].tolist() == [1, 1]
        assert obs.tolist() == [[1], [1]]


def test_bounds_may_differ_between_envs():
    boxes = [spaces.Box(0, high) for high in (1, 2)]
    with build([partial(Scripted, [], box, box) for box in boxes]) as envs:
        assert envs.observation_space == envs.action_space == boxes[0]
        assert envs.reset().shape == (2, 1)


def test_misuse_raises_and_loses_nothing():
    with build([Counter] * 2, 1) as envs:
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])
        envs.reset()
        with pytest.raises(rollout.UsageError, match="step_async"):
            envs.step_wait()
        with pytest.raises(ValueError, match="actions"):
            envs.step([0])
        envs.step_async([0, 0])
        with pytest.raises(rollout.UsageError, match="step_wait"):
            envs.step_async([0, 0])
        assert envs.step_wait()[0].tolist() == [[1], [1]]


def test_reset_cancels_a_pending_step():
    with build([Counter] * 2, 2) as envs:
        envs.reset()
        envs.step_async([0, 0])
        assert envs.reset().tolist() == [[0], [0]]
        assert envs.step([0, 0])[0].tolist() == [[1], [1]]


def test_an_envs_exception_keeps_its_type():
    with build([Troubled] * 2, 2) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError, match="no such luck"):
            envs.step([0, 1])


@pytest.mark.parametrize(
    ("env_fns", "keywords", "error", "message"),
    [
        (Counter, {}, TypeError, "num_instances"),
        ([Counter], {"num_instances": 2}, TypeError, "num_instances"),
        (Counter, {"num_instances": 0}, ValueError, "num_instances"),
        (Counter, {"num_instances": "auto"}, ValueError, "num_workers"),
        ([Counter], {"max_agents": 2}, ValueError, "max_agents"),
        ([Counter], {"start_method": "other"}, ValueError, "other"),
        ([partial(gym.make_vec, "CartPole-v1", 2)], {}, TypeError, "Gymnasium env or a match"),
        ([Counter, Troubled], {}, RuntimeError, "spaces differ"),
    ],
)
def test_bad_arguments(env_fns, keywords, error, message):
    with pytest.raises(error, match=message):
        build(env_fns, **keywords)
