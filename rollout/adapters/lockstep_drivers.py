"""The drivers of the Gymnasium and SB3 adapters. Workers load this, so it must not import SB3."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._codec.spaces import ARRAY_SPACES
from rollout._os.files import under_lock
from rollout.drivers import AgentsDriver, Driver, driver_for
from rollout.drivers.gymnasium import GymnasiumDriver, gymnasium_api
from rollout.drivers.lists import UndecidedDriver
from rollout.drivers.protocols import from_gym


class _AnyAction(spaces.Space):
    loose = True  # arrays are split into rows without a NumPy object for each


# Data of no standard space travels unchanged.
_ANY_OBSERVATION: spaces.Space = spaces.Space()
_ANY_ACTION = _AnyAction((), np.float64)


class LockstepDriver(Driver):
    """A Gymnasium env that sees the very calls that the host library's own classes would make.

    Actions travel as given: narrowing a float would change the episode, and some envs take
    integers outside their space.

    A reset that the caller asks for brings all its keywords as `options`. So it can be told from
    an autoreset, and the pool's seed never replaces one that the env's factory has set.
    """

    def __init__(self, env: Any, action_space: spaces.Space) -> None:
        super().__init__(env)
        self._api = gymnasium_api(env)
        self._fixed_spaces = _map_spaces(_observed, from_gym(env.observation_space)), action_space

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._api.reset(**(options or {}))


class SameStepDriver(LockstepDriver):
    """Puts the final observation, just as the env gave it, into the info of an episode's end."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self._api.step(action)
        if terminated or truncated:
            return observation, reward, terminated, truncated, self._final(observation, info or {})
        return result

    def _final(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {"final_obs": observation, "final_info": info}


class SB3Driver(SameStepDriver):
    def _final(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, "terminal_observation": observation}


class NextStepDriver(LockstepDriver):
    """Answers an autoreset with the final observation, and resets in place of the next step."""

    _finished = False
    _last: Any = None

    def reset(self, seed: int | None, options: Any) -> Any:
        self._finished = options is None
        return (self._last, {}) if self._finished else super().reset(seed, options)

    def step(self, action: Any) -> Any:
        if self._finished:
            self._finished = False
            observation, info = self._api.reset()
            return observation, 0.0, False, False, info
        observation, _, terminated, truncated, _ = result = self._api.step(action)
        if terminated or truncated:  # keeping every step would push the envs out of the cache
            self._last = observation
        return result


def for_gymnasium(env_fn: Callable[[], Any], same_step: bool) -> Driver:
    driver = driver_for(env_fn())
    env = driver.env
    if not isinstance(driver, GymnasiumDriver | UndecidedDriver):
        raise TypeError(f"expected a Gymnasium env with one agent, found {type(env)}")
    kind = SameStepDriver if same_step else NextStepDriver
    return kind(env, _map_spaces(lambda leaf: _ANY_ACTION, from_gym(env.action_space)))


def for_sb3(env_fn: Callable[[], Any]) -> Driver:
    driver = driver_for(env_fn())
    if isinstance(driver, UndecidedDriver):
        driver = driver.as_match() or GymnasiumDriver(driver.env)
    if isinstance(driver, GymnasiumDriver):
        driver = SB3Driver(driver.env, _ANY_ACTION)  # SB3 nests by env first
    elif not isinstance(driver, AgentsDriver):
        raise TypeError(f"expected a Gymnasium env or a match of agents, found {type(driver.env)}")
    driver.reward_dtype, driver.vector_rewards = "float32", False
    return driver


def isolated(build: Callable[[], Driver]) -> Driver:
    """It gets a process of its own, unless it is known to keep to itself."""
    driver = build()
    driver.shares_unchecked = False
    return driver


def taking_turns(build: Callable[[], Driver], path: str, turn: int) -> Driver:
    """It steps and resets only while it holds the lock on byte `turn` of this file."""
    driver: Any = build()
    file = open(path, "r+b", buffering=0)  # noqa: SIM115
    driver.step = under_lock(driver.step, file, turn)
    driver.reset = under_lock(driver.reset, file, turn)
    return driver


def _map_spaces(function: Callable[[spaces.Space], spaces.Space], space: Any) -> spaces.Space:
    """`space`, with `function` of each leaf in its place."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _map_spaces(function, part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_map_spaces(function, part) for part in space])
    return function(space)


def _observed(space: spaces.Space) -> spaces.Space:
    """How observations travel. Their bounds may differ between envs."""
    return _cells(space.dtype, space.shape) if isinstance(space, ARRAY_SPACES) else _ANY_OBSERVATION


class _Cells(spaces.Box):
    def __repr__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@cache
def _cells(dtype: Any, shape: tuple[int, ...]) -> _Cells:
    return _Cells(0, 1, shape, dtype)
