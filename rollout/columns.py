"""Takes what a policy returned into safe keeping."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout import fit, tree
from rollout.errors import Misfit
from rollout.tree import Ragged, Tree


def snapshot(value: Any, rows: int, path: str) -> Tree:
    """A private NumPy copy, checked to have `rows` rows: a policy may reuse its buffers."""
    if hasattr(value, "detach"):  # a tensor; asked first, since the tests below are slow
        value = fit.as_array(value)
    elif type(value) is not np.ndarray:
        if isinstance(value, dict | Mapping):
            return {key: snapshot(part, rows, f"{path}[{key!r}]") for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(snapshot(part, rows, f"{path}[{at}]") for at, part in enumerate(value))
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


def form(value: Tree) -> Any:
    """What must stay the same from batch to batch: the nesting, and the shape of a row."""
    if type(value) is np.ndarray:
        return value.shape[1:]
    if isinstance(value, Ragged):
        return ["ragged", form(value.values)]
    if isinstance(value, dict):
        return {key: form(part) for key, part in value.items()}
    return [form(part) for part in value]
