"""Infos as Gymnasium batches them: an array per key, and a `_key` mask beside it."""

from itertools import chain, compress
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.infos import alike_columns
from rollout._data.batch import Infos


def batched(infos: Infos, rows: np.ndarray, size: int) -> dict[Any, Any]:
    """The infos of `rows`, which ascend, in arrays of `size`."""
    if not any(infos.blobs):
        return {}
    columns = alike_columns(infos.blobs)
    if columns is None or "final_obs" in columns:
        return _by_key(list(infos), rows, size)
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
