"""PPO for envs with flat observations and discrete actions: `python examples/ppo.py --seed 1`.

It trains until the mean return of the last 100 episodes reaches a target.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import cyclopts
import numpy as np
import torch
from torch import Tensor, nn

import rollout
from rollout.torch import Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    env: str = "CartPole-v1"
    seed: int = 0
    target_return: float = 475.0
    max_steps: int = 1_000_000
    num_envs: int = 64
    steps: int = 64  # of each env, between updates
    epochs: int = 4
    minibatch_size: int = 512
    learning_rate: float = 2e-3
    gamma: float = 0.98
    lam: float = 0.8
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    max_grad_norm: float = 0.5


class Result(NamedTuple):
    steps: int
    mean_return: float  # of the last 100 episodes


def mlp(inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, obs_size: int, choices: int) -> None:
        super().__init__()
        self.actor = mlp(obs_size, choices, output_gain=0.01)
        self.critic = mlp(obs_size, 1, output_gain=1.0)

    def forward(self, obs: Tensor) -> rollout.Act:
        """Sample actions. The critic does not run here, but once per rollout, on all rows."""
        log_probs = self.actor(obs).log_softmax(1)
        action = torch.multinomial(log_probs.exp(), 1)
        return rollout.Act(action[:, 0], extras={"log_prob": log_probs.gather(1, action)[:, 0]})

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs)[:, 0]


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, data: rollout.Rollout, settings: Settings
) -> None:
    # `data.bootstrap` holds the true successor of each row where a time limit or the end of the
    # rollout cut an episode short. Its value stands in for the rewards that would have followed.
    all_obs, bootstrap_obs = to_tensors((data.obs, data.bootstrap.obs), dtype=torch.float32)
    with torch.no_grad():
        values, bootstrap_values = agent.value(all_obs), agent.value(bootstrap_obs)
    estimates = rollout.gae(data, values, bootstrap_values, settings.gamma, settings.lam)
    columns = all_obs, *to_tensors((data.action, data.extras["log_prob"], *estimates))

    for _ in range(settings.epochs):
        for rows in torch.randperm(len(data)).split(settings.minibatch_size):
            obs, action, old_log_prob, advantage, returns = (column[rows] for column in columns)
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

            log_probs = agent.actor(obs).log_softmax(1)
            ratio = (log_probs.gather(1, action[:, None])[:, 0] - old_log_prob).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * advantage, clipped * advantage).mean()
            entropy = -(log_probs.exp() * log_probs).sum(1).mean()
            value_error = nn.functional.mse_loss(agent.value(obs), returns)
            loss = settings.value_weight * value_error - gain - settings.entropy_weight * entropy

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), settings.max_grad_norm, foreach=True)
            optimizer.step()


def train(settings: Settings, report=print) -> Result:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    recent: deque[float] = deque(maxlen=100)
    steps, mean_return = 0, float("nan")

    # `ordered` keeps batches independent of timing, so a seed gives the same run every time.
    with rollout.Pool(settings.env, settings.num_envs, seed=settings.seed, ordered=True) as pool:
        agent = Agent(pool.observation_space.shape[0], int(pool.action_space.n))
        optimizer = torch.optim.Adam(
            agent.parameters(), settings.learning_rate, eps=1e-5, fused=True
        )
        collector = rollout.Collector(pool, Policy(agent, compile=True))
        while steps < settings.max_steps:
            data = collector.collect(steps=settings.steps)
            steps += len(data)
            recent.extend(data.episodes.scores)
            if len(recent) == recent.maxlen:
                mean_return = float(np.mean(recent))
                report(f"{steps:>9,} steps   mean return {mean_return:6.1f}")
                if mean_return >= settings.target_return:
                    break
            update(agent, optimizer, data, settings)
    return Result(steps, mean_return)


def main(settings: Settings = Settings()) -> None:
    """Train with PPO until the mean return of the last 100 episodes reaches the target."""
    start = time.perf_counter()
    result = train(settings)
    if not result.mean_return >= settings.target_return:
        raise SystemExit(f"missed {settings.target_return} in {result.steps:,} steps")
    print(f"reached {settings.target_return} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    cyclopts.run(main)
