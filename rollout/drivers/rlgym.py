"""RLGym 2 envs, and others that follow their protocol."""

from typing import Any

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers import rlgym_spaces
from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.protocols import declared_spaces, has_spaces_by_agent
from rollout.drivers.rlgym_episode import Episode


def recognise(env: Any) -> Driver | None:
    if has_spaces_by_agent(env) and hasattr(env, "reset") and hasattr(env, "step"):
        return RLGymDriver(env)
    return None


class RLGymDriver(AgentsDriver):
    """A Gymnasium `observation_space` given here replaces the one found from the data."""

    object_rewards = True

    def __init__(self, env: Any, observation_space: Any = None) -> None:
        super().__init__(env)
        self._observation_space = observation_space
        self._episode = Episode(env)
        self.step = self._episode.step  # type: ignore[method-assign, assignment]

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        observations, actions = declared_spaces(self.env, agent)
        if self._observation_space is not None:
            observations = self._observation_space
        return (
            rlgym_spaces.for_observations(observations, self._episode.observations[agent]),
            rlgym_spaces.for_actions(actions),
        )

    def reset(self, seed: int | None, options: Any) -> Any:
        seed_global_generators(seed)
        return self._episode.begin(self.env.reset())

    def set_state(self, state: Any) -> Any:
        return self._episode.begin(self.env.set_state(state))
