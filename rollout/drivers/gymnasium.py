"""Envs with one agent, of Gymnasium or of the old gym."""

from typing import Any

from rollout.drivers.base import Driver
from rollout.drivers.gym_api import gymnasium_api
from rollout.drivers.protocols import from_gym, has_gym_methods


def recognise(env: Any) -> Driver | None:
    return GymnasiumDriver(env) if has_gym_methods(env) else None


class GymnasiumDriver(Driver):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._api = gymnasium_api(env)
        self.step = self._api.step  # type: ignore[method-assign]  # saves a Python call a step
        self._declared = self._spaces = None, None

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        observations, actions = declared = super().spaces(agent)
        if observations is not self._declared[0] or actions is not self._declared[1]:
            self._declared, self._spaces = declared, (from_gym(observations), from_gym(actions))
        return self._spaces

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._api.reset(seed=seed, options=options)

    def set_state(self, state: Any) -> Any:
        return self._api.set_state(state)
