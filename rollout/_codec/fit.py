"""The slow, thorough side of checking data against a space. Data that fits exactly skips it."""

import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from rollout.errors import Misfit

_FLOAT = np.dtype(np.float64)


def as_array(value: Any) -> np.ndarray:
    """`value` as an array, also if it is a CPU torch tensor that tracks gradients."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach"):
        return (value.detach() if value.requires_grad else value).numpy()
    return np.asarray(value)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"{value.dtype} of shape {value.shape}"
    return f"{type(value).__name__} {reprlib.repr(value)}"


def cast(value: Any, dtype: np.dtype, shape: tuple[int, ...], lenient: bool = False) -> np.ndarray:
    """A contiguous array of this dtype and shape that has the same values, or a `Misfit`.

    A float dtype may round floats and, if `lenient`, integers, but never to infinity.
    """
    try:
        return _cast(value, dtype, shape, lenient)
    except Misfit as misfit:
        raise Misfit(f"expected {dtype} of shape {shape}, {misfit}") from None


def _cast(value: Any, dtype: np.dtype, shape: tuple[int, ...], lenient: bool) -> np.ndarray:
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise Misfit(f"found {describe(value)} ({error})") from None
    if array.shape == (0,) and shape[:1] == (0,):
        return np.empty(shape, dtype)
    if array.dtype.kind not in "biuf":
        raise Misfit(f"found {describe(value)}")
    if array.shape != shape:
        raise Misfit(f"found {array.dtype} of shape {array.shape}")
    if _always_holds(dtype, array.dtype):
        return np.asarray(array, dtype, order="C")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if dtype.kind == "f" and (lenient or array.dtype.kind == "f"):
            changed = np.isinf(result)
            if np.count_nonzero(changed):
                changed &= np.isfinite(array)
        else:  # the first test sees a changed sign, the second a rounded integer
            changed = (result != array) | (result.astype(array.dtype) != array)
    if np.count_nonzero(changed):
        raise Misfit(f"found {array[changed][0]}, which {dtype} cannot hold")
    return result


@cache
def _always_holds(target: np.dtype, source: np.dtype) -> bool:
    # NumPy calls int64 to float64 safe, but it rounds.
    rounds = source.kind in "iu" and target.kind == "f" and source.itemsize == 8
    return np.can_cast(source, target) and not rounds


def fields(value: Any, keys: tuple[Any, ...], as_tuple: bool, lenient: bool = False) -> list[Any]:
    """The parts of a dict or tuple, in the order of `keys`. If `lenient`, a dict may have more."""
    if as_tuple:
        listed = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not listed or len(value) != len(keys):
            raise Misfit(f"expected a tuple of {len(keys)}, found {describe(value)}")
        return list(value)
    if not isinstance(value, Mapping):
        raise Misfit(f"expected a dict with keys {list(keys)}, found {describe(value)}")
    missing = [key for key in keys if key not in value]
    if missing or (len(value) > len(keys) and not lenient):
        problem = f": {missing[0]!r} is missing" if missing else ""
        raise Misfit(f"expected keys {list(keys)}, found {list(value)}{problem}")
    return [value[key] for key in keys]


def offsets(value: Any, rows: int) -> np.ndarray:
    try:
        array = cast(value, np.dtype(np.int64), (rows + 1,))
    except Misfit as misfit:
        raise misfit.within(".offsets") from None
    if array[0] != 0 or (array[1:] < array[:-1]).any():
        raise Misfit(f"expected offsets that start at 0 and never fall, found {array}")
    return array


def reward(value: Any, vectors: bool) -> Any:
    """A float or, if `vectors` are allowed and it has several numbers, a new float64 array."""
    try:
        shape = as_array(value).shape
    except (TypeError, ValueError):
        shape = ()
    if vectors and len(shape) == 1 and shape[0] > 1:
        return cast(value, _FLOAT, shape, lenient=True).copy()
    number = single(value, "biuf", "one number or a vector" if vectors else "one number")
    return number if type(number) is float else cast(number, _FLOAT, (), lenient=True).item()


def numbers(count: int) -> str:
    return "one number" if count == 1 else f"{count} numbers"


def single(value: Any, kinds: str, expected: str) -> Any:
    """The one number in `value`, which may be wrapped in an array of shape () or (1,)."""
    try:
        array = as_array(value)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.size != 1 or array.dtype.kind not in kinds:
        raise Misfit(f"expected {expected}, found {describe(value)}")
    return array.item()
