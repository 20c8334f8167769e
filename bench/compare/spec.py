"""What a row of the comparison is made of."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium as gym

from bench import policies

CPUS = len(os.sched_getaffinity(0))
BEST_PEER = "best peer"


@dataclass(frozen=True)
class Contender:
    name: str
    function: str  # "module:name" in bench.compare.contenders
    settings: dict[str, Any] = field(default_factory=dict)
    # A reference is shown beside the others, but is never the best peer.
    role: Literal["limit", "rollout", "peer", "reference"] = "peer"
    forgive_stalls: bool = False
    survives_freezing: bool = True  # If not, it is started afresh for each round.

    def using(self, **settings: Any) -> "Contender":
        return replace(self, settings=self.settings | settings)


@dataclass(frozen=True)
class Target:
    ratio: float
    against: str = BEST_PEER  # or a contender's name
    contender: str = "rollout"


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

    def make_policy(self) -> policies.Policy:
        return self.policy(self.action_space, self.num_envs * self.agents)
