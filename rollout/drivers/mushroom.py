"""MushroomRL envs, of release 1.10 and of the dev branch."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.base import Driver, derives_from
from rollout.drivers.protocols import box_between
from rollout.drivers.resets import refuse_options


def recognise(env: Any) -> Driver | None:
    if derives_from(env, "mushroom_rl", "VectorizedEnvironment"):
        raise TypeError(f"expected a single MushroomRL env, found the vectorised {type(env)}")
    return MushroomDriver(env) if derives_from(env, "mushroom_rl", "Environment") else None


class MushroomDriver(Driver):
    """MushroomRL leaves the horizon to whoever resets the env. Under autoreset, that is us."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        info = env.info
        self._fixed_spaces = _converted(info.observation_space), _converted(info.action_space)
        self._steps = 0

    def reset(self, seed: int | None, options: Any) -> Any:
        refuse_options(options)
        if seed is not None:
            seed_env(self.env, seed)
        return self._begin(self.env.reset())

    def set_state(self, state: Any) -> Any:
        return self._begin(self.env.reset(state))

    def check_set_state(self) -> None:
        """Every env's `reset` takes a state."""

    def step(self, action: Any) -> Any:
        state, reward, absorbing, info = self.env.step(action)
        self._steps += 1
        truncated = self.autoreset and self._steps >= self.env.info.horizon
        return state, reward, absorbing, truncated, info

    def render(self) -> Any:
        return self.env.render(record=True)

    def close(self) -> None:
        self.env.stop()
        super().close()

    def _begin(self, result: Any) -> Any:
        self._steps = 0
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if has_info else (result, {})


def seed_env(env: Any, seed: int) -> None:
    """Seed the env's own generator if it has one, and the global ones, which built-in envs use."""
    seed_global_generators(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This environment has no custom seed")
        env.seed(seed)


def _converted(space: Any) -> Any:
    if derives_from(space, "mushroom_rl", "Discrete"):
        return spaces.MultiDiscrete([space.n])
    if derives_from(space, "mushroom_rl", "Box"):
        # Always float64: `data_type` is only on the dev branch, and its envs need not keep to it.
        low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
        return box_between(low.astype(float), high.astype(float), np.float64)
    return space
