"""List-style matches, as in rlgym_sim and RLGym 1: a list of agents that all end together."""

from typing import Any

import numpy as np

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.attributes import has_attr, layers, parameters, reset_keywords, takes_seed
from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.gymnasium import GymApi, is_list_of, split_done
from rollout.drivers.protocols import from_gym, has_gym_methods
from rollout.drivers.resets import reset_match


def recognise(env: Any) -> Driver | None:
    if not has_gym_methods(env) or takes_seed(env):
        return None
    if has_attr(env, "_match.agents") or reset_keywords(env) == {"return_info"}:  # RLGym's marks
        return ListsDriver(env)
    made_by_gym = getattr(getattr(env, "spec", None), "id", None) is not None
    return None if made_by_gym else UndecidedDriver(env)


class ListsDriver(AgentsDriver):
    """Agents are named by their place in the list. With only one, the env leaves out the list.

    `first` is what a reset has just returned, if that is to serve as the first one.
    """

    def __init__(self, env: Any, first: Any = None) -> None:
        super().__init__(env)
        self._fixed_spaces = from_gym(env.observation_space), from_gym(env.action_space)
        self._action_shape = getattr(self._fixed_spaces[1], "shape", None)
        self._first = first

    def reset(self, seed: int | None, options: Any) -> Any:
        first, self._first = self._first, None
        if first is None or options:
            return self._by_agent(reset_match(self.env, seed, options)), None
        seed_global_generators(seed)
        return self._by_agent(first), None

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
        terminated, truncated = split_done(done, info)
        ends = [terminated] * len(action), [truncated] * len(action)
        return observations, rewards, *ends, dict.fromkeys(action, info) if info else None

    def _by_agent(self, observations: Any) -> dict[int, Any]:
        if is_list_of(self._fixed_spaces[0], observations):
            return dict(enumerate(observations))
        return {0: observations}


class UndecidedDriver(ListsDriver):
    """A match and a gym 0.21 env have the same methods. The first observation tells which it is."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._api = GymApi(env)
        self._is_match: bool | None = None

    def reset(self, seed: int | None, options: Any) -> Any:
        if self._is_match is None:
            observation, info = self._api.any_reset(seed=seed)
            self._is_match = self._api.shows_match(observation)
            if self._is_match and not options:
                return self._by_agent(observation), None
            if not options:
                return {0: observation}, {0: info}
        if self._is_match:
            return super().reset(seed, options)
        observation, info = self._api.reset(seed=seed, options=options)
        return {0: observation}, {0: info}

    def set_state(self, state: Any) -> Any:
        if self._is_match:
            return super().set_state(state)
        observation, info = self._api.set_state(state)
        return {0: observation}, {0: info}

    def step(self, action: Any) -> Any:
        if self._is_match:
            return super().step(action)
        observation, reward, terminated, truncated, info = self._api.step(action[0])
        return {0: observation}, (reward,), (terminated,), (truncated,), {0: info}

    def as_match(self) -> ListsDriver | None:
        """For a caller that must know before the first reset.

        Finding out takes a reset, which an env that names gym's one `action` is spared.
        """
        stepping = [layer for layer in layers(self.env) if hasattr(layer, "step")]
        if all(parameters(layer.step)[:1] == ["action"] for layer in stepping):
            return None
        observation, _ = self._api.any_reset()
        return ListsDriver(self.env, observation) if self._api.shows_match(observation) else None
