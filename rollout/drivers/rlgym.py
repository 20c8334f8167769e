"""RLGym 2 envs, whose spaces are any objects, by custom such as ("real", 132)."""

from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._codec.spaces import same
from rollout.drivers.base import AgentsDriver, Driver
from rollout.drivers.protocols import bounds_of, declared_spaces, from_gym, has_spaces_by_agent
from rollout.drivers.resets import reset_match
from rollout.drivers.rlgym_episode import Episode


def recognise(env: Any) -> Driver | None:
    if has_spaces_by_agent(env) and hasattr(env, "reset") and hasattr(env, "step"):
        return RLGymDriver(env)
    return None


class RLGymDriver(AgentsDriver):
    """A Gymnasium `observation_space` given here replaces the one found from the data."""

    object_rewards = True
    vector_rewards = False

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
            for_observations(observations, self._episode.observations[agent]),
            for_actions(actions),
        )

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._episode.begin(reset_match(self.env, seed, options))

    def set_state(self, state: Any) -> Any:
        return self._episode.begin(self.env.set_state(state))


class Loose:
    """A space that describes the usual data and enforces nothing: rows travel as they are."""

    loose = True
    declared: Any  # the env's own

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loose) and same(self.declared, other.declared)


class LooseBox(Loose, spaces.Box):
    pass


class LooseMultiDiscrete(Loose, spaces.MultiDiscrete):
    pass


def for_observations(declared: Any, example: Any) -> Any:
    declared = from_gym(declared)
    numeric = isinstance(example, np.ndarray) and example.dtype.kind in "biuf"
    if isinstance(declared, spaces.Space) or not numeric:
        return declared
    _, size = _read(declared)
    if size and min(size) < 0 and example.ndim:
        return _sequence(example.shape[1:], example.dtype)
    if size == example.shape or size == (example.size,):
        return _box(example.shape, example.dtype)
    space = LooseBox(*bounds_of(example.dtype), example.shape, example.dtype)
    space.declared = declared
    return space


def for_actions(declared: Any) -> Any:
    kind, size = _read(declared)
    if kind in ("discrete", "real", "continuous") and size and min(size) > 0:
        return _actions(kind, size)
    return from_gym(declared)


def _read(declared: Any) -> tuple[str | None, tuple[int, ...] | None]:
    """The kind and the size or shape of a space that follows the custom."""
    match declared:
        case (str(kind), Integral() as size):
            return kind, (int(size),)
        case (str(kind), [*shape]) if all(isinstance(size, Integral) for size in shape):
            return kind, tuple(map(int, shape))
    return None, None


# Every new life asks for its spaces, and the same objects need no comparing.


@lru_cache
def _box(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(*bounds_of(dtype), shape, dtype)


@lru_cache
def _sequence(shape: tuple[int, ...], dtype: Any) -> spaces.Sequence:
    return spaces.Sequence(_box(shape, dtype), stack=True)


@lru_cache
def _actions(kind: str, size: tuple[int, ...]) -> Loose:
    space = LooseMultiDiscrete(list(size)) if kind == "discrete" else LooseBox(-1, 1, size)
    space.declared = kind, size
    return space
