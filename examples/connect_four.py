"""Self-play PPO on connect four: `python examples/connect_four.py --seed 1`.

In half of the games the learner plays both sides, and in the others it meets a past copy of itself.
Games against a random player measure it. The run's folder gets TensorBoard logs, and a checkpoint
for `--resume`. It needs tensorboard and pettingzoo[classic].
"""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import cyclopts
import numpy as np
import pettingzoo
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import rollout
from rollout.torch import Policy, to_tensors


@cyclopts.Parameter(name="*")
@dataclass(frozen=True)
class Settings:
    seed: int = 1
    total_steps: int = 200_000  # moves of the learner
    runs: Path = Path("runs")  # gets a folder for this seed
    resume: bool = False
    eval_games: int = 1000  # at the end; a tenth as many after each update
    num_envs: int = 128
    steps: int = 48  # moves in each env, between updates
    opponents: int = 10  # past copies, taken evenly over the run
    epochs: int = 3
    minibatches: int = 16
    learning_rate: float = 2e-3  # falls to 0 over the run
    gamma: float = 0.95
    lam: float = 0.8
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.1  # high, or the games grow too much alike
    max_grad_norm: float = 0.5

    @property
    def folder(self) -> Path:
        return self.runs / f"connect_four-{self.seed}"


def make_env() -> pettingzoo.AECEnv:
    # Its wrappers guard against illegal moves, which the masks rule out.
    return pettingzoo.make("aec", "classic/connect_four_v3").unwrapped


def match_role(env_id: int, agent_id: str) -> str:
    """The learner moves first in every other env."""
    return "learner" if agent_id == f"player_{env_id % 2}" else "opponent"


def training_role(env_id: int, agent_id: str) -> str:
    return "learner" if env_id % 4 < 2 else match_role(env_id, agent_id)


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 64, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 3 * 4, 128), nn.ReLU()
        )
        self.actor, self.critic = nn.Linear(128, 7), nn.Linear(128, 1)

    def forward(self, obs: dict[str, Tensor]) -> rollout.Act:
        log_probs = self.judge(obs)[0]
        action = torch.multinomial(log_probs.exp(), 1)
        return rollout.Act(action[:, 0], extras={"log_prob": log_probs.gather(1, action)[:, 0]})

    def greedy(self, obs: dict[str, Tensor]) -> Tensor:
        return self.judge(obs)[0].argmax(1)

    def judge(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each column and the value, for the player to move."""
        features = self.body(obs["observation"].permute(0, 3, 1, 2).float())
        # With -inf, the entropy would be NaN.
        logits = self.actor(features).masked_fill(obs["action_mask"] == 0, -1e9)
        return logits.log_softmax(1), self.critic(features)[:, 0]


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, data: rollout.Rollout, settings: Settings
) -> dict[str, Tensor]:
    # A row runs from a player's move to its next one, and a loser's -1 lies on its last move. So
    # the advantages are those of any other env, with no signs to flip.
    all_obs, bootstrap_obs = to_tensors((data.obs, data.bootstrap.obs))
    with torch.no_grad():
        values, bootstrap_values = agent.judge(all_obs)[1], agent.judge(bootstrap_obs)[1]
    estimates = rollout.gae(data, values, bootstrap_values, settings.gamma, settings.lam)
    columns = to_tensors((data.action, data.extras["log_prob"], *estimates))

    for _ in range(settings.epochs):
        for rows in torch.randperm(len(data)).chunk(settings.minibatches):
            action, old_log_prob, advantage, returns = (column[rows] for column in columns)
            log_probs, value = agent.judge({key: part[rows] for key, part in all_obs.items()})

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


def random_player(batch: rollout.Batch) -> Tensor:
    return torch.multinomial(to_tensors(batch.obs["action_mask"]).float(), 1)[:, 0]


def win_rate(match: rollout.Collector, games: int) -> np.floating:
    return (match.evaluate(games)["learner"].returns > 0).mean()


def main(settings: Settings = Settings()) -> None:
    """Train by self-play, and play against a random player."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # a network this small gains little from more
    checkpoint = settings.folder / "checkpoint.pt"
    if checkpoint.exists() and not settings.resume:
        raise SystemExit(f"{checkpoint} exists: pass --resume, or another folder as --runs")

    options = {"num_envs": settings.num_envs, "seed": settings.seed, "ordered": True}
    with (
        rollout.Pool(make_env, roles=training_role, **options) as pool,
        rollout.Pool(make_env, roles=match_role, **options) as match_pool,
    ):
        agent, opponent = Agent(), Agent()
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        policies = {"learner": Policy(agent), "opponent": Policy(opponent)}
        collector = rollout.Collector(pool, policies, record=["learner"])
        players = {"learner": Policy(agent, "greedy"), "opponent": random_player}
        match = rollout.Collector(match_pool, players)
        parts = {"agent": agent, "optimizer": optimizer, "collector": collector}

        steps, past = 0, []
        if settings.resume:
            saved = torch.load(checkpoint)
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            steps, past = saved["steps"], saved["past"]
            torch.set_rng_state(saved["rng"])

        with SummaryWriter(settings.folder, purge_step=steps + 1) as log:
            while (progress := steps / settings.total_steps) < 1:
                optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
                if len(past) <= progress * settings.opponents:
                    past.append(deepcopy(agent.state_dict()))
                opponent.load_state_dict(past[torch.randint(len(past), ())])
                data = collector.collect(steps=settings.steps)["learner"]
                figures = update(agent, optimizer, data, settings)

                steps += len(data)
                figures["win_rate"] = win_rate(match, max(1, settings.eval_games // 10))
                print(f"{steps:>9,} steps   won {figures['win_rate']:4.0%}", flush=True)
                for name, figure in figures.items():
                    log.add_scalar(f"train/{name}", figure.item(), steps)

                saved = {name: part.state_dict() for name, part in parts.items()}
                saved |= {"steps": steps, "past": past, "rng": torch.get_rng_state()}
                unfinished = checkpoint.with_suffix(".partial")  # a kill leaves the last one whole
                torch.save(saved, unfinished)
                unfinished.replace(checkpoint)

            won = win_rate(match, settings.eval_games)
            log.add_scalar("evaluation/win_rate", won, steps)
            print(f"evaluation: won {won:.1%} of {settings.eval_games} games against random moves")


if __name__ == "__main__":
    cyclopts.run(main)
