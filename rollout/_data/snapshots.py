"""Copies what a policy returned into plain dicts and tuples, and restores its container types."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec import fit
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit

Containers = Callable[[Tree], Any] | None  # None leaves the tree as it is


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


def containers_of(value: Any) -> Containers:
    """A function that gives a tree the container types of `value`. It holds none of its data."""
    if isinstance(value, Mapping):
        inner: Any = {key: containers_of(value[key]) for key in value.keys()}  # noqa: SIM118
        plain = type(value) is dict and not any(inner.values())
        return None if plain else partial(_mapping, mapping_maker(value), inner)
    if isinstance(value, tuple) or holds_arrays(value):
        inner = [containers_of(part) for part in value]
        plain = type(value) is tuple and not any(inner)
        return None if plain else partial(_sequence, type(value), inner)
    return None


def mapping_maker(value: Mapping[Any, Any]) -> Callable[[dict[Any, Any]], Any]:
    if isinstance(value, defaultdict):
        return partial(type(value), value.default_factory)
    if hasattr(value, "batch_size") and hasattr(value, "batch_dims"):
        return partial(_tensor_dict, type(value), tuple(value.batch_size))
    try:
        takes_dict = list(type(value)(dict(value))) == list(value)  # type: ignore[call-arg]
    except (TypeError, ValueError, AttributeError):
        takes_dict = False
    return type(value) if takes_dict else partial(_by_keywords, type(value))


def _by_keywords(kind: Any, parts: dict[Any, Any]) -> Any:
    return kind(**parts)


def _tensor_dict(kind: Any, batch_size: tuple[int, ...], parts: Any) -> Any:
    rows = [len(part) for part in parts.values() if len(getattr(part, "shape", ()))]
    return kind(parts, batch_size=batch_size and (*rows[:1], *batch_size[1:]))


def _mapping(make: Callable[..., Any], inner: dict[Any, Containers], parts: Tree) -> Any:
    return make({key: restored(each, parts[key]) for key, each in inner.items()})


def _sequence(kind: Any, inner: list[Containers], parts: Tree) -> Any:
    return getattr(kind, "_make", kind)(list(map(restored, inner, parts)))


def restored(containers: Containers, plain: Tree) -> Any:
    return plain if containers is None or plain is None else containers(plain)
