"""What the protocols share: telling them apart, and reading their spaces."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollout._codec.spaces import same
from rollout.drivers.base import derives_from


def has_gym_methods(env: Any) -> bool:
    return all(hasattr(env, n) for n in ("reset", "step", "observation_space", "action_space"))


def has_spaces_by_agent(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None)) or (
        not hasattr(env, "observation_space") and hasattr(env, "observation_spaces")
    )


def declared_spaces(env: Any, agent: Any) -> tuple[Any, Any]:
    """An agent's observation and action space, from the env's methods or else its dicts."""
    if callable(getattr(env, "observation_space", None)):
        return env.observation_space(agent), env.action_space(agent)
    return env.observation_spaces[agent], env.action_spaces[agent]


def copied(observation: Any) -> Any:
    """With its arrays copied. `deepcopy` is slow, and fails on some objects."""
    if isinstance(observation, np.ndarray):
        return observation.copy()
    if isinstance(observation, dict):
        return {key: copied(part) for key, part in observation.items()}
    if type(observation) in (tuple, list):
        return type(observation)(map(copied, observation))
    if isinstance(observation, spaces.GraphInstance):
        return spaces.GraphInstance(*map(copied, observation))
    return observation


def from_gym(space: Any) -> Any:
    """Gymnasium's form of a space of the old `gym` package. Any other comes back as it is."""
    if isinstance(space, spaces.Space):  # asked at every life's start
        return space
    if derives_from(space, "gym", "Box"):
        return box_between(space.low, space.high, space.dtype)
    if derives_from(space, "gym", "Discrete"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if derives_from(space, "gym", "MultiDiscrete"):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if derives_from(space, "gym", "MultiBinary"):
        return spaces.MultiBinary(space.n)
    if derives_from(space, "gym", "Dict"):
        return spaces.Dict([(key, _part(part)) for key, part in space.spaces.items()])
    if derives_from(space, "gym", "Tuple"):
        return spaces.Tuple(map(_part, space.spaces))
    if derives_from(space, "gym", "Sequence"):
        return spaces.Sequence(_part(space.feature_space))
    if derives_from(space, "gym", "Graph"):
        return spaces.Graph(from_gym(space.node_space), from_gym(space.edge_space))
    if derives_from(space, "gym", "Text"):
        letters = "".join(sorted(getattr(space, "character_set", None) or space.charset))  # 0.25
        return spaces.Text(space.max_length, min_length=space.min_length, charset=letters)
    return space


def bounds_of(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def box_between(one: np.ndarray, other: np.ndarray, dtype: Any) -> spaces.Box:
    """Other libraries let a lower bound lie above the upper one, which Gymnasium refuses."""
    low, high = np.asarray(np.minimum(one, other)), np.asarray(np.maximum(one, other))
    return spaces.Box(low, high, low.shape, dtype)


def _part(space: Any) -> spaces.Space:
    converted = from_gym(space)
    return converted if isinstance(converted, spaces.Space) else _Custom(converted)


class _Custom(spaces.Space):
    """A user's own `gym` space, in a class that Gymnasium's containers accept."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return self.original.sample()

    def contains(self, x: Any) -> bool:
        return self.original.contains(x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Custom) and same(self.original, other.original)
