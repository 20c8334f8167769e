"""Estimators, sequences and `Replay` beside their peers: `python -m bench.costs.learning`.

Each figure is the least CPU time of a call over several rounds, in which the two take turns. The
peers get their data in their own layout, prepared beforehand. The nearest thing to `sequences` in
TorchRL is `split_trajectories`, which pads whole lives.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.collectors.utils import split_trajectories
from torchrl.objectives.value import functional

import rollout
from bench.compare.report import table

Call = Callable[[], object]
Rows = Iterator[tuple[str, Call, str, Call]]  # the work, our call, the peer, its call

ROUNDS, ROUND_SECONDS = 5, 0.02
BATCH = 256
#: The shape and dtype of an observation, the axis of its 4 frames, and the buffer's capacity.
OBSERVATIONS = {
    "17 floats": ((17,), np.float32, None, 200_000),
    "4x84x84 bytes": ((4, 84, 84), np.uint8, 0, 4096),
    "84x84x4 bytes": ((84, 84, 4), np.uint8, 2, 4096),
}


class Noise(gym.Env):
    """Random observations, or stacks of random frames, in episodes of about 100 steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape: tuple[int, ...], dtype: type, axis: int | None) -> None:
        self.observation_space = spaces.Box(0, 255, shape, dtype)
        self.obs, self.axis = np.zeros(shape, dtype), axis

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple:
        self.obs = np.roll(self.obs, -1, self.axis)
        newest = self.obs if self.axis is None else np.moveaxis(self.obs, self.axis, 0)[-1]
        newest[...] = self.np_random.integers(256, size=newest.shape, dtype=np.uint8)
        return self.obs, 1.0, self.np_random.random() < 0.01, False, {}


def collect(env: Any, envs: int, steps: int, calls: int = 1) -> list[rollout.Rollout]:
    with rollout.Pool(env, num_envs=envs, seed=0) as pool:
        collector = rollout.Collector(pool, lambda batch: np.zeros(len(batch), int))
        return [collector.collect(steps=steps) for _ in range(calls)]


def on_policy(envs: int, steps: int) -> Rows:
    (data,) = collect("CartPole-v1", envs, steps)
    values, log_ratios = np.random.default_rng(0).random((2, len(data)), np.float32)
    ours = data, values, np.zeros(len(data.bootstrap_rows), np.float32)
    size = f"{envs} envs x {steps} steps"

    def by_env(column: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(column.reshape(steps, envs, -1).swapaxes(0, 1).copy())

    sb3 = buffers.RolloutBuffer(steps, spaces.Box(0, 1), Noise.action_space, "cpu", n_envs=envs)
    last = torch.zeros(envs), np.zeros(envs, bool)
    gae = partial(rollout.gae, *ours)
    yield f"gae, {size}", gae, "SB3", partial(sb3.compute_returns_and_advantage, *last)

    value, done = by_env(values), by_env(data.terminated | data.truncated)
    theirs = value, value, by_env(data.reward).float(), done, by_env(data.terminated)
    peer = partial(functional.vec_generalized_advantage_estimate, 0.99, 0.95, *theirs)
    yield f"gae, {size}", gae, "TorchRL", peer
    peer = partial(functional.vtrace_advantage_estimate, 0.99, by_env(log_ratios), value, *theirs)
    yield f"vtrace, {size}", partial(rollout.vtrace, *ours, log_ratios), "TorchRL", peer

    def sequences() -> object:
        found = data.sequences(16)
        return found.obs, found.action, found.reward, found.mask

    columns = {name: by_env(getattr(data, name)) for name in ("obs", "action", "reward")}
    tensors = TensorDict(columns | {"traj_ids": by_env(data.life)[..., 0]}, [envs, steps])
    peer = partial(split_trajectories, tensors, trajectory_key="traj_ids")
    yield f"sequences, {size}", sequences, "TorchRL", peer


def off_policy(name: str, envs: int) -> Rows:
    shape, dtype, axis, capacity = OBSERVATIONS[name]
    env = Noise(shape, dtype, axis)
    parts = collect(partial(Noise, shape, dtype, axis), envs, 1, calls=24)
    steps = [
        (data.obs, data[:].next_obs, data.action, data.reward, data.terminated, [{}] * envs)
        for data in parts
    ]
    for n_step in (1, 3) if axis is None else (1,):
        ours = rollout.Replay(capacity, n_step=n_step, frame_stack=None if axis is None else 4)
        kind = partial(buffers.NStepReplayBuffer, n_steps=3) if n_step > 1 else buffers.ReplayBuffer
        sb3 = kind(capacity, env.observation_space, env.action_space, "cpu", envs)
        whole = rollout.concat(parts)
        while len(ours) < capacity:
            ours.add(whole)
        for array in (sb3.observations, sb3.next_observations, sb3.actions, sb3.rewards):
            array.fill(1)
        sb3.full = True
        work = f"add + sample({BATCH}), {envs} x {name}, n_step={n_step}"
        yield work, training(ours, [(data,) for data in parts]), "SB3", training(sb3, steps)


def training(buffer: Any, additions: list[tuple]) -> Call:
    endless = itertools.cycle(additions)
    return lambda: (buffer.add(*next(endless)), buffer.sample(BATCH))


def seconds(call: Call) -> float:
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < ROUND_SECONDS:
        for _ in range(calls // 4 + 1):
            call()
        calls += calls // 4 + 1
    return spent / calls


def main() -> None:
    torch.set_num_threads(1)
    groups = [on_policy(8, 16), on_policy(256, 256)]
    groups += [off_policy(name, envs) for name in OBSERVATIONS for envs in (1, 8, 64)]
    rows = []
    for work, ours, peer, theirs in itertools.chain(*groups):
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
        our, their = np.min(rounds, axis=0) * 1e6
        rows.append([work, f"{our:,.0f}", peer, f"{their:,.0f}", f"{their / our:.1f}x"])
    print(table(["work", "rollout, us", "peer", "peer, us", "speed"], rows))


if __name__ == "__main__":
    main()
