"""Envs with one agent: Gymnasium's protocol, also for any version of gym and those halfway."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.attributes import ANY_KEYWORD, layers, parameters, reset_keywords
from rollout.drivers.base import Driver
from rollout.drivers.protocols import from_gym, has_gym_methods
from rollout.drivers.resets import refuse_options
from rollout.errors import Misfit


def recognise(env: Any) -> Driver | None:
    return GymnasiumDriver(env) if has_gym_methods(env) else None


class GymnasiumDriver(Driver):
    """An env with one agent, of Gymnasium or of any version of gym."""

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


def gymnasium_api(env: Any) -> Any:
    """What to call `reset` and `step` on: `env` itself, if it keeps to Gymnasium's protocol."""
    names = reset_keywords(env)
    current = {"seed", "options"} <= names and "return_info" not in names
    return env if current and isinstance(env, gymnasium.Env) else GymApi(env)


class GymApi:
    """`observation_space` is that of one row, where the env's own is not."""

    def __init__(self, env: Any, observation_space: Any = None) -> None:
        self._env = env
        own = observation_space is None
        self._space = from_gym(env.observation_space) if own else observation_space
        self._has_rank = _space_rank(self._space) is not None
        self._names = names = reset_keywords(env)
        self._seeders = [layer for layer in layers(env) if callable(getattr(layer, "seed", None))]
        # A bare `**kwargs` says nothing. Next to a `seed` method, it is as old as that.
        takes_any = ANY_KEYWORD in names
        self._takes_options = "options" in names or takes_any
        self._takes_seed = "seed" in names or (
            takes_any and (not self._seeders or isinstance(env, gymnasium.Env))
        )
        self._asks_info = "return_info" in names and "seed" in names and _passes_info(env)

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.any_reset(**keywords)
        if self._has_rank and self.shows_match(observation):
            raise Misfit(
                f"expected one observation of {self._space}, found {len(observation)} of them; "
                "for a list-style match, return rollout.drivers.lists.ListsDriver(env)"
            )
        return observation, info

    def any_reset(self, **keywords: Any) -> Any:
        """A reset that may give the observations of several agents or envs."""
        seed, options = keywords.get("seed"), keywords.get("options")
        if not self._takes_options:
            refuse_options(options)
        if seed is not None and "seed" not in self._names:
            self._seed(seed)
        if not self._takes_seed:
            keywords.pop("seed", None)
        if not (self._takes_options and (options or self._takes_seed)):
            keywords.pop("options", None)
        if self._asks_info:
            keywords["return_info"] = True
        return self._with_info(self._env.reset(**keywords))

    def set_state(self, state: Any) -> Any:
        return self._with_info(self._env.set_state(state))

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            return result
        observation, reward, done, info = result
        terminated, truncated = split_done(done, info)
        return observation, reward, terminated, truncated, info

    def shows_match(self, observation: Any) -> bool:
        """An array with a stray axis of one is no evidence of that."""
        if not is_list_of(self._space, observation):
            return False
        return isinstance(observation, list | tuple) or len(observation) > 1

    def _seed(self, seed: int) -> None:
        seed_global_generators(seed)
        if self._seeders:
            self._seeders[0].seed(seed)
        elif hasattr(type(inner := getattr(self._env, "unwrapped", self._env)), "np_random"):
            inner.np_random = np.random.default_rng(seed)  # as the base class's reset would

    def _with_info(self, result: Any) -> Any:
        """(observation, info), from that or from a bare observation, which may be a pair too."""
        if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
            return result, {}
        space = self._space
        if isinstance(space, spaces.Tuple) and len(space) == 2:
            is_bare = _has_keys_of(space[1], result[1]) and not is_list_of(space[0], result[0])
        elif isinstance(space, spaces.Sequence):
            is_bare = isinstance(result[0], Mapping) and not space.stack
        else:  # two agents' dicts
            is_bare = isinstance(result, list) and _has_keys_of(space, result[1])
        return (result, {}) if is_bare else result


def split_done(done: Any, info: Any) -> tuple[Any, bool]:
    """(terminated, truncated)."""
    if isinstance(info, Mapping) and info.get("TimeLimit.truncated") and done:
        return False, True
    return done, False


def is_list_of(space: Any, value: Any) -> bool:
    """By rank, since a bare observation may be as long as a list of them."""
    rank = _space_rank(space)
    return isinstance(value, list) if rank is None else _rank(value) > rank


def _space_rank(space: Any) -> int | None:
    """How often one can take the first item of its values, if that is known."""
    if isinstance(space, spaces.Dict | spaces.Text | spaces.Graph):
        return 0
    if isinstance(space, spaces.Tuple | spaces.Sequence):
        part = (
            space.feature_space if isinstance(space, spaces.Sequence) else next(iter(space), None)
        )
        rank = _space_rank(part)
        return None if rank is None else 1 + rank
    shape = getattr(space, "shape", None)
    return None if shape is None else len(shape)


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        if hasattr(value, "edge_links"):  # a graph
            return 0
        return 1 + _rank(value[0]) if value else 1
    return np.ndim(value)


def _is_info(value: Any) -> bool:
    """That of one env, or those of a vector env."""
    if isinstance(value, list) or (isinstance(value, tuple) and value):
        return all(isinstance(each, Mapping) for each in value)
    return value is None or isinstance(value, Mapping)


def _has_keys_of(space: Any, value: Any) -> bool:
    return isinstance(space, spaces.Dict) and all(key in (value or ()) for key in space)


def _passes_info(env: Any) -> bool:
    """Users' wrappers of that time pass `return_info` on, and take the pair for an observation."""
    for layer in layers(env):
        if "return_info" in parameters(layer.reset):
            break
        if not layer.reset.__module__.startswith("gym."):
            return False
    return True
