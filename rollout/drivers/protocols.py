"""What the multi-agent protocols share: telling them apart, and reading their spaces."""

import inspect
from typing import Any

from gymnasium import spaces

from rollout.drivers.base import derives_from


def has_spaces_by_agent(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None)) or (
        not hasattr(env, "observation_space") and hasattr(env, "observation_spaces")
    )


def takes_seed(env: Any) -> bool:
    """Whether `reset` takes a seed. Wrappers that pass on any argument leave it to their env."""
    try:
        parameters = inspect.signature(env.reset).parameters
    except ValueError:  # a compiled method may have no signature
        return True
    if "seed" in parameters:
        return True
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return False
    inner = getattr(env, "env", env)
    return inner is env or not hasattr(inner, "reset") or takes_seed(inner)


def declared_spaces(env: Any, agent: Any) -> tuple[Any, Any]:
    """An agent's observation and action space, from the env's methods or else its dicts."""
    if callable(getattr(env, "observation_space", None)):
        return env.observation_space(agent), env.action_space(agent)
    return env.observation_spaces[agent], env.action_spaces[agent]


def from_gym(space: Any) -> Any:
    """Gymnasium's form of a space of the old `gym` package. Any other comes back as it is."""
    if derives_from(space, "gym", "Box"):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if derives_from(space, "gym", "Discrete"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if derives_from(space, "gym", "MultiDiscrete"):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if derives_from(space, "gym", "MultiBinary"):
        return spaces.MultiBinary(space.n)
    if derives_from(space, "gym", "Dict"):
        return spaces.Dict([(key, from_gym(part)) for key, part in space.spaces.items()])
    if derives_from(space, "gym", "Tuple"):
        return spaces.Tuple(map(from_gym, space.spaces))
    return space
