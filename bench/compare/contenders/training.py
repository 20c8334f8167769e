"""PPO on rollout's collectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import rollout
import rollout.actors
from bench.compare.contenders import Counts
from bench.compare.spec import Workload
from bench.learner.networks import Agent
from bench.learner.ppo import Experience, Learner
from rollout.torch import Policy, to_tensors


class Acting(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: Tensor, state: Tensor | None = None) -> rollout.Act:
        if state is None and self.agent.state_size:
            state = obs.new_zeros(obs.shape[0], self.agent.state_size)
        action, log_prob, value, next_state = self.agent(obs, state)
        extras = {"log_prob": log_prob, "value": value}
        return rollout.Act(
            action, extras if state is None else extras | {"state": state}, next_state
        )


def on_policy(workload: Workload, compile: bool = True, **settings: Any) -> Counts:
    learner = Learner(workload)
    policy = Policy(Acting(learner.agent), compile=compile)
    with rollout.Pool(workload.make_env, workload.num_envs, seed=0, **settings) as pool:
        yield from _train(learner, rollout.Collector(pool, policy).collect)


def in_actors(workload: Workload, compile: bool = True, actors: int = 1, **settings: Any) -> Counts:
    """The envs are split evenly between the actors."""
    learner = Learner(workload)
    policy = Policy(Acting(learner.agent), compile=compile)
    settings |= {"actors": actors, "num_envs": workload.num_envs // actors, "seed": 0}
    with rollout.actors.Collector(workload.make_env, policy, **settings) as collector:
        for count in _train(learner, collector.collect):
            if learner.training.epochs:
                collector.set_weights(policy.get_weights())
            yield count


def _train(learner: Learner, collect: Callable[..., rollout.Rollout]) -> Counts:
    training = learner.training
    while True:
        data = collect(steps=training.steps)
        with torch.inference_mode():
            last = data.bootstrap
            last_state = None if last.state is None else to_tensors(last.state)
            last_values = learner.agent.value(to_tensors(last.obs), last_state)
        estimates = rollout.gae(
            data, data.extras["value"], last_values, training.gamma, training.lam
        )
        done = data.terminated | data.truncated
        columns = data.obs, data.action, data.extras["log_prob"], done, *estimates
        by_step = [
            column.unflatten(0, (training.steps, -1))
            for column in to_tensors(columns, dtype=torch.float32)
        ]
        states = data.extras.get("state")
        first_state = None if states is None else to_tensors(states[data.t == 0])
        learner.update(Experience(*by_step), first_state)
        yield len(data)
