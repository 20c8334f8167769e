"""MAPPO on simple_spread, where three agents cover three landmarks: `python examples/mappo.py`.

The agents share one actor, which sees an agent's own observation. The critic also sees the env's
global state. The run's folder gets TensorBoard logs, and a checkpoint for `--resume`. It needs
tensorboard and mpe2.
"""

from dataclasses import dataclass
from pathlib import Path

import cyclopts
import gymnasium as gym
import torch
from mpe2 import simple_spread_v4
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.torch import Normalizer, Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    seed: int = 1
    total_steps: int = 240_000  # of agents, so three to a step of an env
    runs: Path = Path("runs")  # gets a folder for this seed
    resume: bool = False
    eval_episodes: int = 200
    num_envs: int = 64
    steps: int = 25  # of each env, between updates
    epochs: int = 5
    minibatches: int = 4
    learning_rate: float = 2e-3  # falls to 0 over the run
    gamma: float = 0.9
    lam: float = 0.8
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    max_grad_norm: float = 0.5

    @property
    def folder(self) -> Path:
        return self.runs / f"mappo-simple_spread-{self.seed}"


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, observation_space: gym.Space, state_space: gym.Space, choices: int) -> None:
        super().__init__()
        (obs_size,), (state_size,) = observation_space.shape, state_space.shape
        self.obs_normalizer = Normalizer(observation_space)
        self.state_normalizer = Normalizer(state_space)
        self.actor = mlp(obs_size, choices)
        self.critic = mlp(obs_size + state_size, 1)

    def forward(self, obs: Tensor) -> rollout.Act:
        log_probs = self.log_probs(obs)
        action = torch.multinomial(log_probs.exp(), 1)
        return rollout.Act(action[:, 0], extras={"log_prob": log_probs.gather(1, action)[:, 0]})

    def log_probs(self, obs: Tensor) -> Tensor:
        return self.actor(self.obs_normalizer(obs)).log_softmax(1)

    def value(self, obs: Tensor, global_state: Tensor) -> Tensor:
        """The agents' rewards differ by their collisions, and `obs` says whose value this is."""
        inputs = self.obs_normalizer(obs), self.state_normalizer(global_state)
        return self.critic(torch.cat(inputs, 1))[:, 0]


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    data: rollout.Rollout,
    scaler: rollout.RewardScaler,
    settings: Settings,
) -> dict[str, Tensor]:
    # Every episode ends at a time limit. `data.bootstrap` has the state from before the reset.
    inputs = to_tensors((data.obs, data.global_state))
    with torch.no_grad():
        values = agent.value(*inputs)
        bootstrap_values = agent.value(
            *to_tensors((data.bootstrap.obs, data.bootstrap.global_state))
        )
    estimates = rollout.gae(
        data, values, bootstrap_values, settings.gamma, settings.lam, rewards=scaler(data)
    )
    columns = *inputs, *to_tensors((data.action, data.extras["log_prob"], *estimates))

    for _ in range(settings.epochs):
        for rows in torch.randperm(len(data)).chunk(settings.minibatches):
            obs, state, action, old_log_prob, advantage, returns = (c[rows] for c in columns)
            log_probs, value = agent.log_probs(obs), agent.value(obs, state)

            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            ratio = (log_probs.gather(1, action[:, None])[:, 0] - old_log_prob).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * advantage, clipped * advantage).mean()
            entropy = -(log_probs.exp() * log_probs).sum(1).mean()
            value_loss = nn.functional.mse_loss(value, returns)
            loss = settings.value_weight * value_loss - gain - settings.entropy_weight * entropy

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), settings.max_grad_norm)
            optimizer.step()
    return {"value_loss": value_loss, "entropy": entropy}


def main(settings: Settings = Settings()) -> None:
    """Train with MAPPO, and evaluate the agents beside random ones."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    with rollout.Pool(
        simple_spread_v4.parallel_env,
        settings.num_envs,
        seed=settings.seed,
        ordered=True,
        global_state=True,
    ) as pool:
        choices = int(pool.action_space.n)
        agent = Agent(pool.observation_space, pool.state_space, choices)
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
            while (progress := steps / settings.total_steps) < 1:
                optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
                data = collector.collect(steps=settings.steps)
                scaler.update(data)
                figures = update(agent, optimizer, data, scaler, settings)
                agent.obs_normalizer.update(data)  # last, so the learner saw what the actor saw
                agent.state_normalizer.update(data.global_state)

                steps += len(data)
                if len(data.episodes):
                    figures["return"] = data.episodes.returns.mean()  # of one agent
                    print(f"{steps:>9,} steps   mean return {figures['return']:6.1f}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                saved = {name: part.state_dict() for name, part in parts.items()}
                unfinished = checkpoint.with_suffix(".partial")  # a kill leaves the last one whole
                torch.save(saved | {"steps": steps, "rng": torch.get_rng_state()}, unfinished)
                unfinished.replace(checkpoint)

            trained = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns.mean()
            collector.policy = lambda batch: torch.randint(choices, (len(batch),))
            random = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns.mean()
            log.add_scalar("evaluation/return", trained, steps)
            log.add_scalar("evaluation/random_return", random, steps)
            print(f"evaluation: mean return {trained:.1f}, and {random:.1f} with random actions")


if __name__ == "__main__":
    cyclopts.run(main)
