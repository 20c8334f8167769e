"""Recurrent PPO in a maze that needs memory: `python examples/ppo_recurrent.py --seed 1`.

With `--no-memory`, the same learner can only guess. The run's folder gets TensorBoard logs, and a
checkpoint for `--resume`. It needs tensorboard.
"""

from dataclasses import dataclass
from pathlib import Path

import cyclopts
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.torch import Policy, to_tensors

HIDDEN = 32


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    seed: int = 1
    memory: bool = True
    total_steps: int = 100_000
    runs: Path = Path("runs")  # gets a folder for this seed
    resume: bool = False
    eval_episodes: int = 1000
    num_envs: int = 64
    steps: int = 64  # of each env, between updates
    sequence_length: int = 32  # how far back gradients reach
    epochs: int = 4
    minibatches: int = 4
    learning_rate: float = 5e-3  # falls to 0 over the run
    gamma: float = 0.98
    lam: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.02
    max_grad_norm: float = 0.5

    @property
    def folder(self) -> Path:
        return self.runs / f"ppo_recurrent-{'TMaze' if self.memory else 'no_memory'}-{self.seed}"


class TMaze(gym.Env):
    """A corridor of 8 to 12 cells leads to a junction, where one turn pays 1 and the other -1.

    Only the first observation says which. So without memory, every policy's expected return is 0.
    """

    observation_space = gym.spaces.Box(-1, 1, (2,))  # the sign, and whether this is the junction
    action_space = gym.spaces.Discrete(3)  # left, ahead, right

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.distance = self.np_random.choice([-1, 1]), self.np_random.integers(8, 13)
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        turn = action - 1
        leaves = self.distance == 0 and turn != 0
        if self.distance > 0 and turn == 0:
            self.distance -= 1
        reward = turn * self.sign if leaves else 0
        return np.float32([0, self.distance == 0]), float(reward), bool(leaves), False, {}


def make_env() -> gym.Env:
    return gym.wrappers.TimeLimit(TMaze(), 50)


class Agent(nn.Module):
    def __init__(self, obs_size: int, choices: int, memory: bool) -> None:
        super().__init__()
        self.memory = memory
        self.gru = nn.GRU(obs_size, HIDDEN, batch_first=True)
        nn.init.normal_(self.gru.weight_ih_l0)  # the default is too faint for so few inputs
        nn.init.constant_(self.gru.bias_hh_l0[HIDDEN : 2 * HIDDEN], 2)  # begin by forgetting slowly
        self.actor = nn.Sequential(nn.Linear(HIDDEN, 64), nn.Tanh(), nn.Linear(64, choices))
        self.critic = nn.Sequential(nn.Linear(HIDDEN, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs: Tensor, state: Tensor | None = None) -> rollout.Act:
        """The collector gives each life its own `state` back, and zeros where a life starts."""
        state = obs.new_zeros(len(obs), HIDDEN) if state is None else state
        log_probs, value, state = (part[:, 0] for part in self.unroll(obs[:, None], state))
        action = torch.multinomial(log_probs.exp(), 1)
        extras = {"log_prob": log_probs.gather(1, action)[:, 0], "value": value}
        return rollout.Act(action[:, 0], extras, state)

    def unroll(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, values and states along sequences, as `[sequences, steps, ...]`."""
        if self.memory:
            states = self.gru(obs, state[None])[0]
        else:
            states = self.gru(obs.flatten(0, 1)[:, None])[0].reshape(*obs.shape[:2], HIDDEN)
        return self.actor(states).log_softmax(2), self.critic(states)[..., 0], states


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, data: rollout.Rollout, settings: Settings
) -> dict[str, Tensor]:
    # Where a time limit or the end of the rollout cut a life, its successor comes with its state.
    obs, state = to_tensors((data.bootstrap.obs, data.bootstrap.state))
    with torch.no_grad():
        bootstrap_values = agent.unroll(obs[:, None], state)[1][:, 0]
    estimates = rollout.gae(
        data, data.extras["value"], bootstrap_values, settings.gamma, settings.lam
    )
    # No sequence crosses a life, so the network never has to reset its state on the way.
    sequences = data.sequences(settings.sequence_length)

    for _ in range(settings.epochs):
        for numbers in torch.randperm(len(sequences)).chunk(settings.minibatches):
            batch = sequences[numbers]
            obs, state = to_tensors((batch.obs, batch.state))
            log_probs, value = (part[batch.mask] for part in agent.unroll(obs, state)[:2])
            rows = batch.rows[batch.mask]  # the mask leaves out the padding
            columns = data.action, data.extras["log_prob"], *estimates
            action, old_log_prob, advantage, returns = to_tensors([c[rows] for c in columns])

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
    approx_kl = (ratio - 1 - ratio.log()).mean()
    return {"value_loss": value_loss, "entropy": entropy, "approx_kl": approx_kl}


def main(settings: Settings = Settings()) -> None:
    """Train with recurrent PPO, and evaluate the agent."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    with rollout.Pool(make_env, settings.num_envs, seed=settings.seed, ordered=True) as pool:
        agent = Agent(pool.observation_space.shape[0], int(pool.action_space.n), settings.memory)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        policy = Policy(agent, compile=True)
        collector = rollout.Collector(pool, policy, state_every=settings.sequence_length)
        parts = {"agent": agent, "optimizer": optimizer, "collector": collector}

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
                figures = update(agent, optimizer, data, settings)

                steps += len(data)
                if len(data.episodes):
                    figures["return"] = data.episodes.returns.mean()
                    print(f"{steps:>9,} steps   mean return {figures['return']:5.2f}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                saved = {name: part.state_dict() for name, part in parts.items()}
                unfinished = checkpoint.with_suffix(".partial")  # a kill leaves the last one whole
                torch.save(saved | {"steps": steps, "rng": torch.get_rng_state()}, unfinished)
                unfinished.replace(checkpoint)

            returns = collector.evaluate(settings.eval_episodes, seed=settings.seed).returns
            log.add_scalar("evaluation/return", returns.mean(), steps)
            print(f"evaluation: mean return {returns.mean():.3f} over {len(returns)} episodes")


if __name__ == "__main__":
    cyclopts.run(main)
