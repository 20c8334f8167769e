import csv
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable import evaluation as maskable
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

import rollout
from rollout.adapters.sb3 import VecEnv, VecMonitor, VecNormalize, skip_padding
from tests.support.adapter_envs import Duel, Lineups

# Lives of 5, 1, 1 and 2 steps: 9 rows of an episode have an agent.
EPISODE = ["ab", "a", "ac", "ad", "ad"]
LENGTHS = [1, 1, 2, 5]


class Match(Lineups):
    """Each step earns 1."""

    def __init__(self):
        super().__init__(EPISODE)
        self.possible_agents = list("abcd")

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {name: float(name in actions) for name in rewards}, *rest

    def action_masks(self):
        return np.arange(50) < 7


class FlatMatch(Match):
    _observations = spaces.Box(0, 255, (2,), np.uint8)

    def observe(self, names):
        return {name: obs["who"] for name, obs in super().observe(names).items()}


def build(env_fn=FlatMatch, **keywords):
    torch.set_num_threads(1)
    return closing(VecEnv(env_fn, num_instances=2, num_workers=0, **keywords))


def who(observations):
    return observations["who"] if isinstance(observations, dict) else observations


def model_of(algorithm, envs, **keywords):
    name = "MultiInput" if isinstance(envs.observation_space, spaces.Dict) else "Mlp"
    name += "LstmPolicy" if algorithm is RecurrentPPO else "Policy"
    if algorithm is not A2C:
        keywords["batch_size"] = 5
        keywords["n_critic_updates" if algorithm is TRPO else "n_epochs"] = 1
    small = {"net_arch": [8]} | ({"lstm_hidden_size": 4} if algorithm is RecurrentPPO else {})
    return algorithm(name, envs, n_steps=10, seed=0, policy_kwargs=small, **keywords)


@pytest.mark.parametrize("env_fn", [Match, FlatMatch])
@pytest.mark.parametrize("algorithm", [PPO, A2C, TRPO, MaskablePPO, RecurrentPPO])
def test_a_learner_gets_every_row_of_an_agent_and_no_other(algorithm, env_fn):
    with build(env_fn) as envs:
        model = skip_padding(model_of(algorithm, vec_env.VecMonitor(envs)))
        model.learn(2 * 10 * envs.num_envs)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    expected = sorted(4 * [[ord(name), t] for t, names in enumerate(EPISODE) for name in names])
    for batch_size in (None, 5, 2):
        rows = []
        for batch in model.rollout_buffer.get(batch_size):
            real = getattr(batch, "mask", torch.ones(len(batch.returns))) > 0
            assert 2 <= real.sum() <= (batch_size or 36)
            rows += who(batch.observations)[real].tolist()
            if algorithm is MaskablePPO:
                assert (batch.action_masks.sum(1) == 7).all()
        assert sorted(rows) == expected
    assert model.rollout_buffer.values.size == 36
    episodes = sorted((episode["l"], episode["r"]) for episode in model.ep_info_buffer)
    assert episodes == sorted(8 * [(length, length) for length in LENGTHS])


def test_returns_end_with_each_life():
    with build() as envs:
        model = skip_padding(model_of(PPO, envs, gamma=1, gae_lambda=1, learning_rate=0))
        for weight in model.policy.value_net.parameters():
            torch.nn.init.zeros_(weight)  # so that a truncated life gets no more
        model.learn(1)
    (batch,) = model.rollout_buffer.get()
    for (name, t), found in zip(batch.observations.tolist(), batch.returns.tolist(), strict=True):
        assert found == sum(chr(name) in names for names in EPISODE[t:])


def test_recurrent_minibatches_replay_what_the_policy_did():
    with build() as envs:
        model = model_of(RecurrentPPO, envs, learning_rate=0)
        model.n_steps = 7  # so that rollouts begin in mid-life
        model._setup_model()
        skip_padding(model).learn(3 * 7 * envs.num_envs)
    for batch_size in (None, 3, 4, 11):
        for batch in model.rollout_buffer.get(batch_size):
            values, *_ = model.policy.evaluate_actions(
                batch.observations, batch.actions.flatten(), batch.lstm_states, batch.episode_starts
            )
            real = batch.mask > 0
            torch.testing.assert_close(values.flatten()[real], batch.old_values[real])


def test_without_padding_the_buffer_changes_nothing():
    def weights(prepare):
        with build(Duel) as envs:
            model = prepare(model_of(PPO, vec_env.VecNormalize(envs)))
            return model.learn(80).policy.parameters_to_vector()

    np.testing.assert_array_equal(weights(skip_padding), weights(lambda model: model))


def test_padding_is_an_error_until_the_learner_skips_it(tmp_path):
    refused = partial(pytest.raises, rollout.UsageError, match=r"row 2 is padding.*skip_padding")
    with build() as envs:
        model = model_of(PPO, envs)
        with refused():
            model.learn(1)
        assert envs.get_attr("t") == [0] * envs.num_envs
        skip_padding(skip_padding(model)).learn(1).save(tmp_path / "model")
        for other in (PPO.load(tmp_path / "model", envs), DQN("MlpPolicy", envs, buffer_size=99)):
            with refused():
                other.learn(1)
        with refused():
            evaluate_policy(model, envs, warn=False)
        with pytest.raises(TypeError, match="rollout buffer, such as PPO, found DQN"):
            skip_padding(other)
        with build() as others:
            model.set_env(others)
            assert model.learn(1).rollout_buffer.active.sum() == 36


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="padding to be True or False"):
        build(padding="no")
    with pytest.raises(TypeError, match="rollout's VecEnv, found DummyVecEnv"):
        skip_padding(PPO("MlpPolicy", "CartPole-v1"))


monitored_or_not = pytest.mark.parametrize(
    "monitor", [VecMonitor, vec_env.VecMonitor, vec_env.VecCheckNan, lambda envs: envs]
)


@monitored_or_not
@pytest.mark.filterwarnings("error:.*Monitor")
def test_evaluation_counts_no_episode_of_padding(monitor):
    with build(padding=True, max_agents=2) as envs:
        model = model_of(PPO, envs)
        returns, lengths = evaluate_policy(model, monitor(envs), 12, return_episode_rewards=True)
    assert sorted(returns) == sorted(lengths) == sorted(2 * [1, 1, 2, 5, 5, 5])


@monitored_or_not
@pytest.mark.parametrize(
    ("algorithm", "evaluate"), [(PPO, evaluate_policy), (MaskablePPO, maskable.evaluate_policy)]
)
def test_evaluation_ends_although_slots_are_never_filled(algorithm, evaluate, monitor):
    with build(padding=True, max_agents=[2, 5]) as envs:
        model = model_of(algorithm, envs)
        returns, lengths = evaluate(model, monitor(envs), 28, return_episode_rewards=True)
        assert returns == lengths
        assert (len(lengths), set(lengths)) == (28, set(LENGTHS))

        envs.reset()  # for any other caller, agents keep to the lowest slots
        for _ in range(3 * len(EPISODE)):
            *_, infos = envs.step(np.zeros(7, int))
            assert not any("episode" in info for info in infos)
            assert not envs.active[4:].any()


@monitored_or_not
def test_evaluation_in_a_callback_ends_and_moves_no_agent_of_the_training_envs(monitor):
    with build(padding=True) as envs, build(padding=True) as others:
        callback = EvalCallback(monitor(others), n_eval_episodes=8, eval_freq=4, verbose=0)
        model = skip_padding(model_of(PPO, monitor(envs))).learn(1, callback)
    assert 1 <= callback.last_mean_reward <= 5
    assert model.rollout_buffer.active.any(0).tolist() == 2 * [True, True, False, False]


def test_the_monitor_s_file_and_the_normalizer_s_moments_are_the_agents(tmp_path):
    with build(Match) as envs:
        monitor = vec_env.VecMonitor(envs, str(tmp_path), info_keywords=("name",))
        normalized = vec_env.VecNormalize(monitor)
        skip_padding(model_of(PPO, normalized)).learn(1)
        normalized.save(tmp_path / "moments")
        loaded = VecNormalize.load(tmp_path / "moments", envs)
        monitor.close()
    logged = csv.DictReader((tmp_path / "monitor.csv").read_text().splitlines()[1:])
    assert sorted(int(episode["l"]) for episode in logged) == sorted(4 * LENGTHS)
    assert monitor.episode_count == 16
    seen = [[ord(name), t] for t in [0, 1, 2, 3, 4] * 2 + [0] for name in EPISODE[t]]
    np.testing.assert_allclose(loaded.obs_rms["who"].mean, np.mean(seen, 0), rtol=1e-4)
    assert round(loaded.ret_rms.count) == 36
