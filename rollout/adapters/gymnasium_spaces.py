"""A vector env's spaces, from those of its envs, and its observations in their form."""

from operator import eq
from typing import Any

from gymnasium import Space, spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import utils

from rollout.adapters.lockstep_drivers import ARRAY_SPACES


def check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"expected observation_mode to be a pair of spaces, found {mode}")
    elif mode not in ("same", "different"):
        raise ValueError(
            f"expected observation_mode to be 'same', 'different' or two spaces, found {mode!r}"
        )


def observation_spaces(each: list[Space], mode: Any) -> tuple[Space, Space]:
    """That of the batch, and that of one env."""
    if mode == "same":
        hint = "; observation_mode='different' lets bounds differ"
        _expect_each("observation space", each, each[0], hint=hint)
        return utils.batch_space(each[0], len(each)), each[0]
    whole, single = (utils.batch_differing_spaces(each), each[0]) if mode == "different" else mode
    _expect_each("shapes and dtypes of", each, single, is_space_dtype_shape_equiv)
    return whole, single


def action_spaces(each: list[Space]) -> tuple[Space, Space]:
    _expect_each("action space", each, each[0])
    return utils.batch_space(each[0], len(each)), each[0]


def concatenated(space: Space, columns: Any) -> Any:
    """A pool's observations in Gymnasium's form, where what is no array is a tuple of rows."""
    if isinstance(space, ARRAY_SPACES):
        return columns
    if isinstance(space, spaces.Dict):
        return {key: concatenated(part, columns[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(concatenated, space.spaces, columns))
    out: Any = utils.create_empty_array(space, len(columns))
    return utils.concatenate(space, list(columns), out)


def _expect_each(
    what: str, found: list[Space], expected: Space, agree: Any = eq, hint: str = ""
) -> None:
    for env, space in enumerate(found):
        if not agree(expected, space):
            raise RuntimeError(f"expected the {what} {expected}, found {space} in env {env}{hint}")
