"""Batches of nested data: dicts and tuples whose leaves are arrays or `Ragged`, a row each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Tree = Any


class Ragged:
    """Rows of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` may itself nest. An integer index gives one row's values; a slice, an array of
    indices or a mask gives a `Ragged` of those rows.
    """

    __slots__ = ("offsets", "values")

    def __init__(self, values: Tree, offsets: Any) -> None:
        self.values = values
        self.offsets = offsets

    @classmethod
    def from_lengths(cls, values: Tree, lengths: Any) -> "Ragged":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Tree]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> Any:
        offsets = np.asarray(self.offsets)
        starts, stops = offsets[:-1][rows], offsets[1:][rows]
        if starts.ndim == 0:
            return take(self.values, slice(starts, stops))
        picked = Ragged.from_lengths(None, stops - starts)
        shifts = np.repeat(starts - picked.offsets[:-1], stops - starts)
        picked.values = take(self.values, np.arange(len(shifts)) + shifts)
        return picked

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Call `function` on each array or `Ragged`, with the same leaf of the `others`."""
    if isinstance(tree, np.ndarray):
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def take(tree: Tree, rows: Any) -> Tree:
    return map_leaves(lambda leaf: leaf[rows], tree)


def join(trees: Sequence[Tree]) -> Tree:
    """The rows of all `trees`, one after the other."""
    return map_leaves(_join_leaves, *trees)


def _join_leaves(*parts: Any) -> Any:
    filled = [part for part in parts if len(part)] or [parts[0]]
    if isinstance(filled[0], Ragged):
        lengths = np.concatenate([part.lengths for part in filled])
        return Ragged.from_lengths(join([part.values for part in filled]), lengths)
    if len({(part.shape[1:], part.dtype.kind in "biufc") for part in filled}) > 1:
        return objects(row for part in filled for row in part)
    return np.concatenate(filled)


def objects(values: Iterable[Any]) -> np.ndarray:
    """One axis of Python objects, whatever each of them holds."""
    return np.fromiter(values, object)


def column(values: list[Any]) -> np.ndarray:
    """One numeric array if that keeps every value, else an array of objects."""
    try:
        array = np.array(values)
    except ValueError:  # the shapes differ
        return objects(values)
    rounded = (
        array.ndim == 1
        and array.dtype == np.float64
        and (np.abs(array) >= 2**53).any()
        and any(isinstance(value, int | np.integer) for value in values)
    )
    return array if array.dtype.kind in "biufc" and not rounded else objects(values)
