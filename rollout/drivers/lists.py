"""List-style matches, as in rlgym_sim and RLGym 1: a list of agents that all end together."""

from typing import Any

import numpy as np

from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.protocols import from_gym, takes_seed
from rollout.seeds import seed_global_generators


def recognise(env: Any) -> Driver | None:
    if all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
        return None if takes_seed(env) else ListsDriver(env)
    return None


class ListsDriver(AgentsDriver):
    """Agents are named by their place in the list. With only one, the env leaves out the list."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._spaces = from_gym(env.observation_space), from_gym(env.action_space)
        self._shape, self._action_shape = (getattr(s, "shape", None) for s in self._spaces)

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self._spaces

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        return self._by_agent(self.env.reset()), None

    def set_state(self, state: Any) -> Any:
        return self._by_agent(self.env.set_state(state)), None

    def step(self, action: Any) -> Any:
        actions: Any = list(action.values())
        if self._action_shape is not None:
            actions = np.array(actions)  # rlgym_sim's parsers call its methods
        observations, rewards, done, info = self.env.step(actions)
        observations = self._by_agent(observations)
        if not isinstance(rewards, list | tuple):
            rewards = np.atleast_1d(rewards)
        if not len(observations) == len(rewards) == len(action):
            raise ValueError(
                f"expected an observation and a reward for each of {len(action)} agents, "
                f"found {len(observations)} and {len(rewards)}"
            )
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        count = len(action)
        ends = [False if truncated else done] * count, [truncated] * count
        return observations, rewards, *ends, dict.fromkeys(action, info) if info else None

    def _by_agent(self, observations: Any) -> dict[int, Any]:
        if self._shape is None:
            bare = not isinstance(observations, list)
        else:  # by rank, since a bare observation may be as long as a list of them
            bare = _rank(observations) <= len(self._shape)
        return {0: observations} if bare else dict(enumerate(observations))


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + _rank(value[0]) if value else 1
    return np.ndim(value)
