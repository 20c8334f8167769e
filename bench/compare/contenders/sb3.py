"""Stable-Baselines3's vector envs and collection loop, and rollout's counterparts."""

from contextlib import closing

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from bench.compare.contenders import Counts
from bench.compare.spec import Workload

COLLECT_STEPS = 128


def serial(workload: Workload) -> Counts:
    return _step(workload, DummyVecEnv(_factories(workload)))


def subprocess(workload: Workload) -> Counts:
    workload.make_env().close()  # Forked workers then share torch and the simulator.
    return _step(workload, SubprocVecEnv(_factories(workload), start_method="fork"))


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
