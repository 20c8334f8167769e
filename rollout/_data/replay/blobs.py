"""Rows that have no fixed size, ragged ones and Python objects, as bytes and back."""

from itertools import pairwise
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.values import dump, load
from rollout._tree import Ragged


def encode(name: str, empty: Any, leaf: Any) -> np.ndarray:
    """The bytes of each row of `leaf`, whose rows must be like those of `empty`."""
    if _kind(leaf) != _kind(empty):
        raise unlike(name, empty, leaf)
    if not isinstance(leaf, Ragged):
        return tree.objects(map(dump, leaf))
    # In the first rollout's order of keys, so that equal rows have equal bytes.
    values = tree.map_leaves(lambda _, part: part, empty.values, leaf.values)
    offsets = np.asarray(leaf.offsets).tolist()
    return tree.objects(
        dump((stop - start, tree.take(values, slice(start, stop))))
        for start, stop in pairwise(offsets)
    )


def decode(empty: Any, blobs: list[bytes]) -> Any:
    rows = [load(blob) for blob in blobs]
    if isinstance(empty, Ragged):
        values = tree.join([empty.values, *(values for _, values in rows)])
        return Ragged.from_lengths(values, [length for length, _ in rows])
    array = np.empty((len(rows), *empty.shape[1:]), empty.dtype)
    for number, row in enumerate(rows):
        array[number] = row
    return array


def unlike(name: str, empty: Any, found: Any) -> ValueError:
    return ValueError(f"expected {name} to have {_kind(empty)}, found {_kind(found)}")


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        return ["ragged", tree.map_leaves(_kind, leaf.values)]
    if isinstance(leaf, np.ndarray) and leaf.ndim:
        return f"{leaf.dtype} rows of shape {leaf.shape[1:]}"
    return f"a {type(leaf).__name__}"
