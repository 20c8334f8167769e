"""IMPALA: `python examples/impala.py --seed 1`.

Actors go on collecting while the learner learns, and V-trace corrects for their older weights. It
suits envs with flat observations and discrete actions. The run's folder gets TensorBoard logs, and
a checkpoint for `--resume`. It needs tensorboard. For a cluster, use `rollout.ray.Collector`.
"""

from dataclasses import dataclass
from pathlib import Path

import cyclopts
import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.actors import Collector
from rollout.torch import Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    env: str = "CartPole-v1"
    seed: int = 1
    total_steps: int = 500_000
    runs: Path = Path("runs")  # gets a folder for this env and seed
    resume: bool = False
    eval_episodes: int = 100
    actors: int = 2
    num_envs: int = 16  # of each actor
    lag: int = 1  # how many rollouts the actors work ahead
    steps: int = 32  # of each env, between updates
    learning_rate: float = 2e-3  # falls to 0 over the run
    gamma: float = 0.99
    value_weight: float = 0.5
    entropy_weight: float = 0.001
    max_grad_norm: float = 0.5
    checkpoint_every: int = 50  # updates

    @property
    def folder(self) -> Path:
        return self.runs / f"impala-{self.env}-{self.seed}"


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
        """Runs in the actors, on their copy of the weights."""
        log_probs = self.actor(obs).log_softmax(1)
        action = torch.multinomial(log_probs.exp(), 1)
        return rollout.Act(action[:, 0], extras={"log_prob": log_probs.gather(1, action)[:, 0]})


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, data: rollout.Rollout, settings: Settings
) -> dict[str, Tensor]:
    obs, bootstrap_obs, action, behaviour_log_prob = to_tensors(
        (data.obs, data.bootstrap.obs, data.action, data.extras["log_prob"]), dtype=torch.float32
    )
    log_probs = agent.actor(obs).log_softmax(1)
    log_prob = log_probs.gather(1, action[:, None])[:, 0]
    values, bootstrap_values = agent.critic(obs)[:, 0], agent.critic(bootstrap_obs)[:, 0]
    log_ratios = log_prob - behaviour_log_prob
    rewards = data.reward * (1 - settings.gamma)  # so that values are of the size of one reward
    advantages, targets = to_tensors(
        rollout.vtrace(data, values, bootstrap_values, log_ratios, settings.gamma, rewards=rewards)
    )

    gain = (log_prob * advantages).mean()
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()
    value_loss = nn.functional.mse_loss(values, targets)
    optimizer.zero_grad()
    (settings.value_weight * value_loss - gain - settings.entropy_weight * entropy).backward()
    nn.utils.clip_grad_norm_(agent.parameters(), settings.max_grad_norm)
    optimizer.step()
    return {"value_loss": value_loss, "entropy": entropy, "log_ratio_size": log_ratios.abs().mean()}


def main(settings: Settings = Settings()) -> None:
    """Train with IMPALA, and evaluate the agent."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    with gym.make(settings.env) as env:
        agent = Agent(env.observation_space.shape[0], int(env.action_space.n))
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    policy, steps = Policy(agent, compile=True), 0
    if settings.resume:  # before the actors take their copies of the policy
        saved = torch.load(checkpoint)
        agent.load_state_dict(saved["agent"])
        optimizer.load_state_dict(saved["optimizer"])
        steps = saved["steps"]

    with Collector(
        settings.env,
        policy,
        actors=settings.actors,
        lag=settings.lag,
        num_envs=settings.num_envs,
        seed=settings.seed,
        ordered=True,
    ) as collector:
        if settings.resume:
            collector.load_state_dict(saved["collector"])
        parts = {"agent": agent, "optimizer": optimizer, "collector": collector}

        with SummaryWriter(settings.folder, purge_step=steps + 1) as log:
            while (progress := steps / settings.total_steps) < 1:
                optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
                data = collector.collect(steps=settings.steps)
                figures = update(agent, optimizer, data, settings)
                figures["lag"] = (collector.version - data.extras["policy_version"]).mean()
                version = collector.set_weights(policy.get_weights())

                steps += len(data)
                if len(data.episodes):
                    figures["return"] = data.episodes.returns.mean()
                    print(f"{steps:>9,} steps   mean return {figures['return']:7.1f}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                if version % settings.checkpoint_every == 0 or steps >= settings.total_steps:
                    saved = {name: part.state_dict() for name, part in parts.items()}
                    unfinished = checkpoint.with_suffix(".partial")  # a kill spares the last one
                    torch.save(saved | {"steps": steps}, unfinished)
                    unfinished.replace(checkpoint)

            collector.flush()  # the rollouts that the actors have begun
            returns = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns
            log.add_scalar("evaluation/return", returns.mean(), steps)
            print(f"evaluation: mean return {returns.mean():.1f} over {len(returns)} episodes")


if __name__ == "__main__":
    cyclopts.run(main)
