"""Takes what a policy returned into safe keeping."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec import fit
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit


def snapshot(value: Any, rows: int, path: str, is_state: bool = False) -> Tree:
    """A private NumPy copy, checked to have `rows` rows: a policy may reuse its buffers.

    A list is a column, except that in a state a list of arrays is a container, as in `[h, c]`.
    """
    if hasattr(value, "detach") and not hasattr(value, "keys"):  # the tests below are slow
        value = fit.as_array(value)
    elif type(value) is not np.ndarray:
        if isinstance(value, dict | Mapping):
            return {
                key: snapshot(value[key], rows, f"{path}[{key!r}]", is_state)
                for key in value.keys()  # noqa: SIM118  # iterating a TensorDict gives its rows
            }
        if isinstance(value, tuple) or (is_state and holds_arrays(value)):
            return tuple(
                snapshot(part, rows, f"{path}[{at}]", is_state) for at, part in enumerate(value)
            )
        if is_state and value is None:
            return None
        if isinstance(value, Ragged):
            try:
                offsets = fit.offsets(value.offsets, rows).copy()
            except Misfit as misfit:
                raise misfit.within(path) from None
            return Ragged(snapshot(value.values, offsets[-1], f"{path}.values"), offsets)
        value = tree.column(value) if isinstance(value, list) else fit.as_array(value)
    if value.shape[:1] != (rows,):
        raise Misfit(f"expected {rows} rows, found {fit.describe(value)}").within(path)
    return copy.deepcopy(value) if value.dtype.hasobject else value.copy()


def holds_arrays(value: Any) -> bool:
    """Whether it is a list of arrays or containers, rather than of a number for each row."""
    return isinstance(value, list) and (
        not value
        or any(isinstance(v, list | tuple | Mapping) or getattr(v, "ndim", 0) for v in value)
    )


def form(value: Tree) -> Any:
    """What must stay the same from batch to batch: the nesting, and the shape of a row."""
    if type(value) is np.ndarray:
        return value.shape[1:]
    if isinstance(value, Ragged):
        return ["ragged", form(value.values)]
    if isinstance(value, dict):
        return {key: form(part) for key, part in value.items()}
    return None if value is None else [form(part) for part in value]
