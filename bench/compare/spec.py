"""What a row of the comparison is made of."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium as gym

from bench import policies

CPUS = len(os.sched_getaffinity(0))
BEST_PEER = "best peer"
HIDDEN = 64  # The width of the layers in training.

Network = Literal["mlp", "lstm", "cnn"]


@dataclass(frozen=True)
class Contender:
    name: str
    function: str | None  # "module:name" in bench.compare.contenders; None if it cannot take part
    settings: dict[str, Any] = field(default_factory=dict)
    # A reference is shown beside the others, but is never the best peer.
    role: Literal["limit", "rollout", "peer", "reference"] = "peer"
    forgive_stalls: bool = False
    survives_freezing: bool = True  # If not, it is started afresh for each round.
    environment: str | None = None  # Its own virtualenv, in bench.compare.environments.
    note: str = ""  # For the table.

    def using(self, **settings: Any) -> "Contender":
        return replace(self, settings=self.settings | settings)


@dataclass(frozen=True)
class Target:
    ratio: float
    against: str = BEST_PEER  # or a contender's name
    contender: str = "rollout"


@dataclass(frozen=True)
class Training:
    network: Network = "mlp"
    steps: int = 64  # of each env, between updates
    epochs: int = 2
    minibatch: int = 1024
    # The weights change but the policy hardly does, so a contender that gets through more updates
    # does not also get longer episodes, with fewer resets.
    learning_rate: float = 1e-6
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    max_grad_norm: float = 0.5


@dataclass(frozen=True)
class Workload:
    name: str
    make_env: Callable[..., Any]
    num_envs: int
    action_space: gym.Space  # of one row
    targets: list[Target]
    contenders: list[Contender]
    agents: int = 1
    policy: Callable[[Any, int], policies.Policy] = policies.predrawn
    training: Training | None = None
    title: str = ""  # For the chart, in place of the name.

    def make_policy(self) -> policies.Policy:
        return self.policy(self.action_space, self.num_envs * self.agents)
