"""Spaces, observations and infos, batched as Gymnasium's vector envs do it."""

from itertools import chain, compress
from operator import eq
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import utils

from rollout import _tree as tree
from rollout._codec.infos import alike_columns
from rollout._codec.spaces import ARRAY_SPACES
from rollout._codec.values import load_dicts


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


def batched_infos(blobs: list[bytes], rows: np.ndarray, size: int) -> dict[Any, Any]:
    """Those of `rows`, which ascend: an array of `size` per key, and a `_key` mask beside it."""
    if not any(blobs):
        return {}
    columns = alike_columns(blobs)
    if columns is None or "final_obs" in columns:
        return _by_key(load_dicts(blobs), rows, size)
    result, mask = {}, _mask(rows, size)
    for key, column in columns.items():
        result[key], result[f"_{key}"] = _spread(column, rows, size, 0), mask.copy()
    return result


def _by_key(infos: list[dict[Any, Any]], rows: np.ndarray, size: int) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key in dict.fromkeys(chain.from_iterable(infos)):
        values = [info[key] for info in infos if key in info]
        owners = rows
        if len(values) < len(infos):
            owners = np.array(list(compress(rows.tolist(), [key in info for info in infos])))
        if key == "final_obs":
            result[key] = _spread(tree.objects(values), owners, size, None)
        elif all(isinstance(value, dict) for value in values):
            result[key] = _by_key(values, owners, size)
        else:
            result[key] = _array(values, owners, size)
        result[f"_{key}"] = _mask(owners, size)
    return result


def _mask(rows: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[rows] = True
    return mask


def _array(values: list[Any], rows: np.ndarray, size: int) -> np.ndarray:
    """Typed as Gymnasium does it, by the first value, unless that would change a later one."""
    first = values[0]
    one_type = len(set(map(type, values))) == 1
    if one_type and (type(first) in (float, bool) or isinstance(first, np.number)):
        return _spread(np.array(values, type(first)), rows, size, 0)
    if one_type and type(first) is np.ndarray and len({(v.dtype, v.shape) for v in values}) == 1:
        return _spread(np.array(values, first.dtype), rows, size, 0)
    numeric = type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)
    column = tree.column(values) if numeric else tree.objects(values)
    return _spread(column, rows, size, None if column.dtype == object else 0)


def _spread(column: np.ndarray, rows: np.ndarray, size: int, filler: int | None) -> np.ndarray:
    if len(rows) == size:
        return column
    spread = (np.empty if filler is None else np.zeros)((size, *column.shape[1:]), column.dtype)
    spread[rows] = column
    return spread
