"""PPO for continuous actions: `python examples/ppo_continuous.py --env Hopper-v5 --seed 1`.

It normalises observations and rewards, with the hyperparameters of CleanRL's
ppo_continuous_action. The run's folder gets TensorBoard logs, a checkpoint for `--resume`, and a
video of the trained agent. It needs tensorboard and imageio[ffmpeg].
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cyclopts
import gymnasium as gym
import imageio
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.torch import Normalizer, Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    env: str = "HalfCheetah-v5"
    seed: int = 1
    total_steps: int = 1_000_000
    runs: Path = Path("runs")  # gets a folder for this env and seed
    resume: bool = False
    video: bool = True
    eval_episodes: int = 10
    num_envs: int = 1
    num_workers: int | None = None
    steps: int = 2048  # of each env, between updates
    epochs: int = 10
    minibatches: int = 32
    learning_rate: float = 3e-4  # falls to 0 over the run
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    max_grad_norm: float = 0.5

    @property
    def folder(self) -> Path:
        return self.runs / f"{self.env}-{self.seed}"


def make_env(name: str, **options) -> gym.Env:
    return gym.wrappers.ClipAction(gym.make(name, **options))


def mlp(inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, output_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        (inputs,), (outputs,) = observation_space.shape, action_space.shape
        self.normalizer = Normalizer(observation_space)  # its statistics are in the state dict
        self.actor = mlp(inputs, outputs, output_gain=0.01)
        self.critic = mlp(inputs, 1, output_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def forward(self, obs: Tensor) -> Tensor:
        """Sample actions for raw observations. All else is computed once per rollout."""
        mean = self.actor(self.normalizer(obs))
        return mean + self.log_std.exp() * torch.randn_like(mean)

    def log_prob(self, normalized: Tensor, action: Tensor) -> Tensor:
        """Up to a constant, which cancels in PPO's ratio."""
        noise = (action - self.actor(normalized)) / self.log_std.exp()
        return -0.5 * noise.square().sum(1) - self.log_std.sum()

    def value(self, normalized: Tensor) -> Tensor:
        return self.critic(normalized).squeeze(1)


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    data: rollout.Rollout,
    rewards: np.ndarray,
    settings: Settings,
) -> dict[str, Tensor]:
    data = data.map_obs(agent.normalizer)
    all_obs, bootstrap_obs, actions = to_tensors(
        (data.obs, data.bootstrap.obs, data.action), dtype=torch.float32
    )
    with torch.no_grad():
        log_probs = agent.log_prob(all_obs, actions)
        values, bootstrap_values = agent.value(all_obs), agent.value(bootstrap_obs)
    estimates = rollout.gae(
        data, values, bootstrap_values, settings.gamma, settings.lam, rewards=rewards
    )
    columns = all_obs, actions, log_probs, values, *to_tensors(estimates)
    parameters = list(agent.parameters())

    for _ in range(settings.epochs):
        order = torch.randperm(len(data))
        minibatches = zip(*(c[order].chunk(settings.minibatches) for c in columns), strict=True)
        for obs, action, old_log_prob, old_value, advantage, returns in minibatches:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            ratio = (agent.log_prob(obs, action) - old_log_prob).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * advantage, clipped * advantage).mean()

            value = agent.value(obs)
            near = value.clamp(old_value - settings.clip, old_value + settings.clip)
            value_loss = 0.5 * torch.max((value - returns) ** 2, (near - returns) ** 2).mean()

            optimizer.zero_grad()
            (settings.value_weight * value_loss - gain).backward()
            nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm, foreach=True)
            optimizer.step()
    return {"value_loss": value_loss, "approx_kl": (ratio - 1 - ratio.log()).mean()}


def train(settings: Settings) -> Agent:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    with rollout.Pool(
        partial(make_env, settings.env),
        settings.num_envs,
        num_workers=settings.num_workers,
        seed=settings.seed,
        ordered=True,
    ) as pool:
        agent = Agent(pool.observation_space, pool.action_space)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        scaler = rollout.RewardScaler(settings.gamma)
        collector = rollout.Collector(pool, Policy(agent, compile=True))
        parts = {"agent": agent, "optimizer": optimizer, "scaler": scaler, "collector": collector}

        steps = 0
        if settings.resume:
            saved = torch.load(checkpoint)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            steps = saved["steps"]
            torch.set_rng_state(saved["rng"])

        with SummaryWriter(settings.folder, purge_step=steps + 1) as log:
            while steps < settings.total_steps:
                rate = settings.learning_rate * (1 - steps / settings.total_steps)
                optimizer.param_groups[0]["lr"] = rate
                data = collector.collect(steps=settings.steps)
                scaler.update(data)
                figures = update(agent, optimizer, data, scaler(data), settings)
                agent.normalizer.update(data)  # last, so that the learner saw what the actor saw

                steps += len(data)
                if len(data.episodes):
                    figures["return"] = data.episodes.returns.mean()  # of the env's own rewards
                    print(f"{steps:>9,} steps   mean return {figures['return']:7.1f}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                saved = {name: part.state_dict() for name, part in parts.items()}
                unfinished = checkpoint.with_suffix(".partial")  # a kill leaves the last one whole
                torch.save(saved | {"steps": steps, "rng": torch.get_rng_state()}, unfinished)
                unfinished.replace(checkpoint)

            returns = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns
            log.add_scalar("evaluation/return", returns.mean(), steps)
            print(f"evaluation: mean return {returns.mean():.1f} over {len(returns)} episodes")
    return agent


def film(agent: Agent, settings: Settings) -> None:
    """Save one evaluation episode. The worker renders, and each batch brings its frame."""
    if "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")  # its default needs a screen
    make = partial(make_env, settings.env, render_mode="rgb_array")
    with rollout.Pool(make, 1, probe=lambda env: env.render()) as pool:
        fps, policy = pool.get_attr("metadata")[0]["render_fps"], Policy(agent)
        path = settings.folder / "evaluation.mp4"
        with imageio.get_writer(path, fps=fps, macro_block_size=2) as video:

            def filming(batch: rollout.Batch) -> np.ndarray:
                video.append_data(batch.probes[0])
                return policy(batch)

            rollout.Collector(pool, filming).evaluate(1, seed=settings.seed)


def main(settings: Settings = Settings()) -> None:
    """Train with PPO, evaluate the agent and film it."""
    agent = train(settings)
    if settings.video:
        film(agent, settings)


if __name__ == "__main__":
    cyclopts.run(main)
