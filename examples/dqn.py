"""Dueling double DQN with n-step returns from a `Replay`: `python examples/dqn.py --seed 1`.

It suits envs with flat observations and discrete actions. The run's folder gets TensorBoard logs,
and a checkpoint, with the buffer, for `--resume`. It needs tensorboard.
"""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import cyclopts
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.torch import Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    env: str = "CartPole-v1"
    seed: int = 1
    total_steps: int = 150_000
    runs: Path = Path("runs")  # gets a folder for this env and seed
    resume: bool = False
    eval_episodes: int = 100
    num_envs: int = 16
    steps: int = 64  # of each env, between updates
    minibatches: int = 48  # of an update, after which the target network catches up
    minibatch_size: int = 128
    capacity: int = 200_000
    n_step: int = 20
    gamma: float = 0.99
    learning_rate: float = 2e-3  # falls to 0 over the run
    final_epsilon: float = 0.02
    exploring: float = 0.25  # the share of the run over which epsilon falls from 1
    checkpoint_every: int = 20  # updates

    @property
    def folder(self) -> Path:
        return self.runs / f"dqn-{self.env}-{self.seed}"


class Agent(nn.Module):
    def __init__(self, obs_size: int, choices: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(obs_size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.value, self.advantages = nn.Linear(64, 1), nn.Linear(64, choices)
        self.epsilon = 1.0

    def forward(self, obs: Tensor) -> Tensor:
        random = torch.randint(self.advantages.out_features, (len(obs),))
        return torch.where(torch.rand(len(obs)) < self.epsilon, random, self.greedy(obs))

    def greedy(self, obs: Tensor) -> Tensor:
        return self.advantages(self.body(obs)).argmax(1)

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        features = self.body(obs)
        advantages = self.advantages(features)
        chosen = advantages.gather(1, action[:, None])[:, 0]
        return self.value(features)[:, 0] + chosen - advantages.mean(1)


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, replay: rollout.Replay, settings: Settings
) -> dict[str, Tensor]:
    target = deepcopy(agent)
    for _ in range(settings.minibatches):
        sample = replay.sample(settings.minibatch_size)
        obs, action, reward, next_obs, discount = to_tensors(sample, dtype=torch.float32)
        with torch.no_grad():
            next_q = target.q(next_obs, agent.greedy(next_obs))
        q = agent.q(obs, action)
        # `discount` covers the steps taken. It is 0 after termination, but not at a time limit.
        loss = nn.functional.mse_loss(q, reward + discount * next_q)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return {"loss": loss, "q": q.mean()}


def main(settings: Settings = Settings()) -> None:
    """Train with DQN, and evaluate the greedy policy."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    with rollout.Pool(settings.env, settings.num_envs, seed=settings.seed, ordered=True) as pool:
        agent = Agent(pool.observation_space.shape[0], int(pool.action_space.n))
        optimizer = torch.optim.Adam(agent.parameters(), fused=True)
        collector = rollout.Collector(pool, Policy(agent, compile=True))
        replay = rollout.Replay(
            settings.capacity, n_step=settings.n_step, gamma=settings.gamma, seed=settings.seed
        )
        parts = {"agent": agent, "optimizer": optimizer, "collector": collector, "replay": replay}

        steps = updates = 0
        if settings.resume:
            saved = torch.load(checkpoint)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            steps = saved["steps"]
            torch.set_rng_state(saved["rng"])

        with SummaryWriter(settings.folder, purge_step=steps + 1) as log:
            while (progress := steps / settings.total_steps) < 1:
                optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
                agent.epsilon = max(1 - progress / settings.exploring, settings.final_epsilon)
                data = collector.collect(steps=settings.steps)
                replay.add(data)
                figures = update(agent, optimizer, replay, settings)

                steps, updates = steps + len(data), updates + 1
                if len(data.episodes):
                    figures["return"] = data.episodes.returns.mean()
                    print(f"{steps:>9,} steps   mean return {figures['return']:7.1f}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                if updates % settings.checkpoint_every == 0 or steps >= settings.total_steps:
                    saved = {name: part.state_dict() for name, part in parts.items()}
                    unfinished = checkpoint.with_suffix(".partial")  # a kill spares the last one
                    torch.save(saved | {"steps": steps, "rng": torch.get_rng_state()}, unfinished)
                    unfinished.replace(checkpoint)

            collector.policy = Policy(agent, "greedy")
            returns = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns
            log.add_scalar("evaluation/return", returns.mean(), steps)
            print(f"evaluation: mean return {returns.mean():.1f} over {len(returns)} episodes")


if __name__ == "__main__":
    cyclopts.run(main)
