"""Stable-Baselines3's vector envs and collection loop, and rollout's counterparts."""

from contextlib import closing
from functools import partial

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from bench.compare.contenders import Counts
from bench.compare.spec import HIDDEN, Workload

COLLECT_STEPS = 128
# These policies are the networks of bench.learner.
ALGORITHMS = {
    "mlp": partial(PPO, "MlpPolicy"),
    "lstm": partial(RecurrentPPO, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": HIDDEN}),
    "cnn": partial(PPO, "CnnPolicy"),
}


def serial(workload: Workload) -> Counts:
    return _step(workload, DummyVecEnv(_factories(workload)))


def subprocess(workload: Workload) -> Counts:
    return _step(workload, _subprocesses(workload))


def adapter(workload: Workload, **settings: int) -> Counts:
    from rollout.adapters.sb3 import VecEnv

    return _step(workload, VecEnv(_factories(workload), **settings))


def collect_rollouts(workload: Workload) -> Counts:
    """PPO's own collection, with GAE. On CartPole it is fastest over the serial class."""
    with closing(DummyVecEnv(_factories(workload))) as envs:
        model = _ppo(envs)
        _, callback = model._setup_learn(total_timesteps=2**62)
        while True:
            model.collect_rollouts(envs, callback, model.rollout_buffer, COLLECT_STEPS)
            yield COLLECT_STEPS * envs.num_envs


def collector(workload: Workload) -> Counts:
    """The same job and the same network under rollout's `Collector`."""
    import rollout

    with closing(DummyVecEnv([workload.make_env])) as for_spaces:
        network = _ppo(for_spaces).policy
    network.set_training_mode(False)

    def policy(batch: rollout.Batch) -> rollout.Act:
        with torch.no_grad():
            action, value, log_prob = network(torch.as_tensor(batch.obs))
        return rollout.Act(action, extras={"value": value.flatten(), "log_prob": log_prob})

    with rollout.Pool(workload.make_env, workload.num_envs, seed=0) as pool:
        collector = rollout.Collector(pool, policy)
        while True:
            data = collector.collect(steps=COLLECT_STEPS)
            with torch.no_grad():
                last_values = network.predict_values(torch.as_tensor(data.bootstrap.obs))
            rollout.gae(data, data.extras["value"], last_values.flatten().numpy())
            yield len(data.reward)


def ppo(workload: Workload, subprocesses: bool = False) -> Counts:
    """The two halves of PPO's `learn`, without its logging."""
    training = workload.training
    torch.distributions.Distribution.set_default_validate_args(False)
    envs = _subprocesses(workload) if subprocesses else DummyVecEnv(_factories(workload))
    with closing(envs):
        model = ALGORITHMS[training.network](
            envs,
            n_steps=training.steps,
            n_epochs=training.epochs,
            batch_size=training.minibatch,
            learning_rate=training.learning_rate,
            gamma=training.gamma,
            gae_lambda=training.lam,
            clip_range=training.clip,
            vf_coef=training.value_weight,
            ent_coef=training.entropy_weight,
            max_grad_norm=training.max_grad_norm,
            seed=0,
            device="cpu",
        )
        _, callback = model._setup_learn(total_timesteps=2**62)
        while True:
            model.collect_rollouts(envs, callback, model.rollout_buffer, training.steps)
            if training.epochs:
                model.train()
            yield training.steps * envs.num_envs


def _subprocesses(workload: Workload) -> VecEnv:
    workload.make_env().close()  # Forked workers then share torch and the simulator.
    return SubprocVecEnv(_factories(workload), start_method="fork")


def _factories(workload: Workload) -> list:
    return [workload.make_env] * workload.num_envs


def _ppo(envs: VecEnv) -> PPO:
    return PPO("MlpPolicy", envs, n_steps=COLLECT_STEPS, seed=0, device="cpu")


def _step(workload: Workload, envs: VecEnv) -> Counts:
    with closing(envs):
        policy = workload.make_policy()
        envs.seed(0)
        obs = envs.reset()
        while True:
            obs, _, _, _ = envs.step(policy(obs))
            yield envs.num_envs
