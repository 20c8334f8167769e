"""Copies what a policy returned into plain dicts and tuples, and restores its container types."""

cimport numpy as cnp

from rollout._data.arrays cimport copy_of

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Optional

from rollout import _tree as tree
from rollout._codec import fit
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit

cnp.import_array()

Containers = Optional[Callable[[Tree], Any]]  # None leaves the tree as it is


def snapshot(value, Py_ssize_t rows, path, bint is_state=False):
    """A private NumPy copy, checked to have `rows` rows: a policy may reuse its buffers.

    A list is a column, except that in a state a list of arrays is a container, as in `[h, c]`.
    """
    try:
        return copied(value, rows, is_state)
    except Misfit as misfit:
        raise misfit.within(path) from None


cdef copied(value, Py_ssize_t rows, bint is_state):
    if cnp.PyArray_CheckExact(value):
        return copied_array(value, rows)
    if type(value) is not dict and hasattr(value, "detach") and not hasattr(value, "keys"):
        return copied_array(fit.as_array(value), rows)  # the tests below are slow
    if isinstance(value, (dict, Mapping)):
        # Iterating a TensorDict gives its rows.
        return {key: copied_part(value, key, rows, is_state) for key in value.keys()}
    if isinstance(value, tuple) or (is_state and holds_arrays(value)):
        return tuple([copied_part(value, at, rows, is_state) for at in range(len(value))])
    if is_state and value is None:
        return None
    if isinstance(value, Ragged):
        offsets = fit.offsets(value.offsets, rows).copy()
        return Ragged(snapshot(value.values, offsets[rows], ".values"), offsets)
    value = tree.column(value) if isinstance(value, list) else fit.as_array(value)
    return copied_array(value, rows)


cdef copied_part(value, key, Py_ssize_t rows, bint is_state):
    try:
        return copied(value[key], rows, is_state)
    except Misfit as misfit:
        raise misfit.within(f"[{key!r}]") from None


cdef copied_array(cnp.ndarray array, Py_ssize_t rows):
    if cnp.PyArray_NDIM(array) == 0 or cnp.PyArray_DIM(array, 0) != rows:
        raise Misfit(f"expected {rows} rows, found {fit.describe(array)}")
    if not cnp.PyArray_ISNUMBER(array) and array.dtype.hasobject:
        return copy.deepcopy(array)
    return copy_of(array)


def holds_arrays(value):
    """Whether it is a list of arrays or containers, rather than of a number for each row."""
    return isinstance(value, list) and (
        not value
        or any(isinstance(v, list | tuple | Mapping) or getattr(v, "ndim", 0) for v in value)
    )


cpdef form(value):
    """What must stay the same from batch to batch: the nesting, and the shape of a row."""
    cdef int axis
    if cnp.PyArray_CheckExact(value):
        return tuple([cnp.PyArray_DIM(value, axis) for axis in range(1, cnp.PyArray_NDIM(value))])
    if isinstance(value, Ragged):
        return ["ragged", form(value.values)]
    if isinstance(value, dict):
        return {key: form(part) for key, part in value.items()}
    return None if value is None else [form(part) for part in value]


def containers_of(value):
    """A function that gives a tree the container types of `value`. It holds none of its data."""
    if isinstance(value, Mapping):
        inner = {key: containers_of(value[key]) for key in value.keys()}
        plain = type(value) is dict and not any(inner.values())
        return None if plain else partial(_mapping, mapping_maker(value), inner)
    if isinstance(value, tuple) or holds_arrays(value):
        inner = [containers_of(part) for part in value]
        plain = type(value) is tuple and not any(inner)
        return None if plain else partial(_sequence, type(value), inner)
    return None


def mapping_maker(value):
    if isinstance(value, defaultdict):
        return partial(type(value), value.default_factory)
    if hasattr(value, "batch_size") and hasattr(value, "batch_dims"):
        return partial(_tensor_dict, type(value), tuple(value.batch_size))
    try:
        takes_dict = list(type(value)(dict(value))) == list(value)
    except (TypeError, ValueError, AttributeError):
        takes_dict = False
    return type(value) if takes_dict else partial(_by_keywords, type(value))


def _by_keywords(kind, parts):
    return kind(**parts)


def _tensor_dict(kind, batch_size, parts):
    rows = [len(part) for part in parts.values() if len(getattr(part, "shape", ()))]
    return kind(parts, batch_size=batch_size and (*rows[:1], *batch_size[1:]))


def _mapping(make, inner, parts):
    return make({key: restored(each, parts[key]) for key, each in inner.items()})


def _sequence(kind, inner, parts):
    return getattr(kind, "_make", kind)(list(map(restored, inner, parts)))


def restored(containers, plain):
    return plain if containers is None or plain is None else containers(plain)
