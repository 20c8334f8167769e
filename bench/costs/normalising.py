"""The normalisers and `to_tensordict` beside their peers: `python -m bench.costs.normalising`."""

import time
from collections.abc import Callable, Iterator
from statistics import median

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict import TensorDict
from torchrl.envs.transforms import ObservationNorm

import rollout
from bench.compare.report import table
from rollout.torch import Normalizer, to_tensordict

Job = Callable[[], object]
Races = Iterator[tuple[str, Job, str, Job]]  # what, ours, the peer's name, the peer's

OBSERVATIONS = [((17,), np.float32, 1), ((17,), np.float32, 2**16), ((4, 84, 84), np.uint8, 256)]
ROLLOUTS = [(8, 1), (1, 2048), (256, 128)]  # envs, steps


def vec_normalize(space: gym.Space, envs: int = 1) -> VecNormalize:
    env = gym.make("CartPole-v1")
    env.observation_space = space
    peer = VecNormalize(DummyVecEnv([lambda: env]))
    peer.returns = np.zeros(envs)
    return peer


def observations(shape: tuple[int, ...], dtype: type, rows: int) -> Races:
    space = gym.spaces.Box(0, 255, shape, dtype)
    obs = np.random.default_rng(0).uniform(0, 255, (rows, *shape)).astype(dtype)
    ours, peer, size = rollout.Normalizer(space), vec_normalize(space), f"{obs.shape}"
    yield f"update {size}", lambda: ours.update(obs), "SB3", lambda: peer.obs_rms.update(obs)
    yield f"normalise {size}", lambda: ours(obs), "SB3", lambda: peer.normalize_obs(obs)

    module, tensor = Normalizer(space), torch.from_numpy(obs)
    module.update(obs)
    transform = ObservationNorm(torch.ones(shape), torch.ones(shape), ["x"], standard_normal=True)
    yield (
        f"normalise {size} in torch",
        lambda: module(tensor),
        "TorchRL",
        lambda: transform(TensorDict({"x": tensor}, [rows]))["x"].clamp(-10, 10),
    )


def rollouts(envs: int, steps: int) -> Races:
    with rollout.Pool("CartPole-v1", envs, num_workers=1, seed=0) as pool:
        collector = rollout.Collector(pool, lambda batch: (batch.obs[:, 2] > 0).astype(int))
        collector.collect(steps=1)
        data, peer = collector.collect(steps=steps), vec_normalize(pool.observation_space, envs)
    scaler, size = rollout.RewardScaler(), f"{envs} envs x {steps} steps"
    rewards, ends = data.reward.reshape(steps, envs), data.terminated.reshape(steps, envs)

    def scale() -> np.ndarray:
        scaler.update(data)
        return scaler(data)

    def scale_each_step() -> None:  # the part of `VecNormalize.step_wait` that is about rewards
        for reward, ended in zip(rewards, ends, strict=True):
            peer._update_reward(reward)
            peer.normalize_reward(reward)
            peer.returns[ended] = 0

    def convert() -> TensorDict:
        vars(data).pop("next_obs", None)
        return to_tensordict(data)

    def by_hand() -> TensorDict:  # right only for a fixed number of agents
        def by_env(**columns: np.ndarray) -> dict[str, torch.Tensor]:
            tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
            return {n: t.view(steps, envs, -1).transpose(0, 1) for n, t in tensors.items()}

        vars(data).pop("next_obs", None)  # a new rollout has yet to build it
        flags = {"terminated": data.terminated, "truncated": data.truncated}
        flags["done"] = data.terminated | data.truncated
        before = by_env(observation=data.obs, action=data.action, **flags)
        after = by_env(observation=data.next_obs, reward=data.reward, **flags)
        ids = by_env(traj_ids=data.life, env_id=data.env_id, agent=data.agent, row=data.t)
        before |= by_env(is_init=data.step == 0, step_count=data.step)
        after |= by_env(is_init=data.step < 0, step_count=data.step + 1)
        return TensorDict(before | {"next": after, "collector": ids}, [envs, steps]).contiguous()

    yield f"scale rewards, {size}", scale, "SB3", scale_each_step
    yield f"to_tensordict, {size}", convert, "by hand", by_hand


def microseconds(job: Job) -> float:
    calls, start = 0, time.process_time()
    while (spent := time.process_time() - start) < 0.03:
        for _ in range(calls + 1):
            job()
        calls += calls + 1
    return spent / calls * 1e6


def main() -> None:
    torch.set_num_threads(1)
    races = [race for case in OBSERVATIONS for race in observations(*case)]
    races += [race for case in ROLLOUTS for race in rollouts(*case)]
    rows = []
    for what, ours, name, peers in races:
        rounds = [(microseconds(ours), microseconds(peers)) for _ in range(5)]
        own, other = map(median, zip(*rounds, strict=True))
        rows.append([what, f"{own:,.0f}", name, f"{other:,.0f}", f"{other / own:.2f}x"])
    print(table(["job", "µs", "peer", "its µs", "speed"], rows))


if __name__ == "__main__":
    main()
