"""A nested field of a rollout, such as `obs`, as one column for each of its leaves."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.fit import as_array
from rollout._data.replay.columns import Blobs, Incoming, Values
from rollout._data.replay.frames import Frames
from rollout._tree import Ragged, Tree

FrameStack = int | Mapping[Any, Any] | None


class Field:
    """`depth` is the frames in a stack, or a dict of them by key; None if it has no successors."""

    def __init__(self, name: str, example: Tree, capacity: int, depth: FrameStack) -> None:
        self.name = name
        self.columns: list[Any] = []
        self._capacity = capacity
        self._nesting = self._add_columns(name, example, depth)
        self._is_flat = not isinstance(self._nesting, dict | tuple | None)

    @property
    def empty(self) -> Tree:
        return self.nested(column.empty for column in self.columns)

    def accept(self, rows: int, values: Tree, *successors: Any) -> list[Incoming]:
        """`successors` are `inner`, `tails` and `places`, as the columns take them."""
        if self._is_flat and type(values) is np.ndarray:
            return [self._nesting.accept(rows, values, *successors)]
        trees = values, *successors[:2]
        leaves = zip(*(_leaves(self.name, self._nesting, each) for each in trees), strict=True)
        pairs = zip(self.columns, leaves, strict=True)
        return [column.accept(rows, *arrays, *successors[2:]) for column, arrays in pairs]

    def nested(self, leaves: Iterator[Any]) -> Tree:
        """Takes as many of `leaves` as it has columns."""
        if self._is_flat:
            return next(leaves)
        return tree.map_leaves(lambda _: next(leaves), self._nesting)

    def _add_columns(self, name: str, value: Tree, depth: FrameStack) -> Tree:
        keys = list(value.keys()) if isinstance(value, Mapping) else []
        if isinstance(depth, Mapping) and not (keys and set(depth) <= set(keys)):
            raise ValueError(f"expected frame_stack to name keys of {name}, {keys}, found {depth}")
        if isinstance(value, Mapping):
            depths = depth if isinstance(depth, Mapping) else dict.fromkeys(keys, depth)
            return {
                key: self._add_columns(f"{name}[{key!r}]", value[key], depths.get(key, 1))
                for key in keys
            }
        if isinstance(value, tuple):
            parts = enumerate(value)
            return tuple(self._add_columns(f"{name}[{at}]", part, depth) for at, part in parts)
        if value is None:
            return None
        self.columns.append(self._column(name, _as_leaf(name, value), depth))
        return self.columns[-1]

    def _column(self, name: str, leaf: Any, depth: Any) -> Any:
        empty = leaf[np.arange(0)]
        if isinstance(leaf, Ragged) or leaf.dtype.hasobject:
            if depth not in (None, 1):
                found = "a Ragged" if isinstance(leaf, Ragged) else "objects"
                raise ValueError(f"expected {name} to be a stack of {depth} frames, found {found}")
            return Blobs(name, empty, self._capacity, depth is not None)
        if depth is None:
            return Values(name, empty, self._capacity)
        return Frames(name, empty, self._capacity, depth)


def _leaves(name: str, nesting: Tree, value: Tree) -> Iterator[Any]:
    """Those of `value`, in the order of the columns."""
    if _parts(nesting) != _parts(value):
        expected, found = _parts(nesting), _parts(value)
        raise ValueError(f"expected {name} to have {expected} as before, found {found}")
    if isinstance(nesting, dict | tuple):
        for key in nesting if isinstance(nesting, dict) else range(len(nesting)):
            yield from _leaves(f"{name}[{key!r}]", nesting[key], value[key])
    elif nesting is not None:
        yield _as_leaf(name, value)


def _parts(value: Tree) -> Any:
    if isinstance(value, tuple):
        return f"{len(value)} parts"
    if isinstance(value, dict | Mapping):
        return set(value.keys())
    return "no value" if value is None else "one array"


def _as_leaf(name: str, value: Any) -> Any:
    leaf = value if isinstance(value, Ragged) else as_array(value)
    if not getattr(leaf, "ndim", 1):
        raise ValueError(f"expected rows of {name}, found a {type(value).__name__}")
    return leaf
