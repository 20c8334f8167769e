"""RLGym 2 envs, and others that follow their protocol."""

from typing import Any

from rollout.drivers import rlgym_spaces
from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.protocols import declared_spaces, has_spaces_by_agent, seed_global_generators


def recognise(env: Any) -> Driver | None:
    if has_spaces_by_agent(env) and hasattr(env, "reset") and hasattr(env, "step"):
        return RLGymDriver(env)
    return None


class RLGymDriver(AgentsDriver):
    """An agent that is done has no more rows, but the env goes on getting its last action.

    A Gymnasium `observation_space` given here takes the place of the one found from the data.
    """

    object_rewards = True

    def __init__(self, env: Any, observation_space: Any = None) -> None:
        super().__init__(env)
        self._observation_space = observation_space
        self._observations: dict[Any, Any] = {}
        self._last_actions: dict[Any, Any] = {}  # of the agents that are done

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        observations, actions = declared_spaces(self.env, agent)
        if self._observation_space is not None:
            observations = self._observation_space
        return (
            rlgym_spaces.for_observations(observations, self._observations[agent]),
            rlgym_spaces.for_actions(actions),
        )

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        return self._begin(self.env.reset())

    def set_state(self, state: Any) -> Any:
        return self._begin(self.env.set_state(state))

    def step(self, action: Any) -> Any:
        done = self._last_actions
        if done:
            known = done | action
            action = {agent: known[agent] for agent in self._observations if agent in known}
        observations, rewards, terminated, truncated = self.env.step(action.copy())
        self._observations = observations
        if done:
            observations = {a: value for a, value in observations.items() if a not in done}
        if any(terminated.values()) or any(truncated.values()):
            done |= {a: action[a] for a in action if terminated.get(a) or truncated.get(a)}
        return observations, rewards, terminated, truncated, None

    def _begin(self, observations: Any) -> Any:
        if not hasattr(observations, "items"):
            raise TypeError(f"expected a dict of observations by agent, found {type(observations)}")
        self._observations, self._last_actions = observations, {}
        return observations, None
