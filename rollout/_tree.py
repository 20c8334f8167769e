"""Batches of nested data: dicts and tuples whose leaves are arrays or `Ragged`, a row each."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

Tree = Any

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


class Ragged:
    """Rows of different lengths: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` may itself nest. An integer index gives one row's values; a slice, an array of
    indices or a mask gives a `Ragged` of those rows.
    """

    __module__ = "rollout"  # so that pickles name no private module
    __slots__ = ("offsets", "values")

    def __init__(self, values: Tree, offsets: Any) -> None:
        self.values = values
        self.offsets = offsets

    @classmethod
    def from_lengths(cls, values: Tree, lengths: Any) -> "Ragged":
        """Row `i` has the next `lengths[i]` of `values`."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @property
    def lengths(self) -> np.ndarray:
        """The number of values in each row."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Tree]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int | np.integer) -> Tree: ...
    @overload
    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "Ragged": ...
    @overload
    def __getitem__(self, rows: Any) -> Any: ...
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
    if isinstance(tree, (dict, Mapping)):
        keys = tree.keys()  # iterating a TensorDict gives its rows
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in keys}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def map_arrays(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Call `function` on each array, also on the values and offsets of a `Ragged`."""
    if type(tree) is np.ndarray:
        return function(tree)

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged(map_arrays(function, leaf.values), function(leaf.offsets))
        return function(leaf)

    return map_leaves(visit, tree)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def take(tree: Tree, rows: Any) -> Tree:
    return map_leaves(lambda leaf: leaf[rows], tree)


def select(tree: Tree, rows: np.ndarray) -> Tree:
    """The rows with these numbers, sharing nothing with `tree`."""
    if type(tree) is np.ndarray and not tree.dtype.hasobject:
        return tree[rows]
    return detached(take(tree, rows))


def row_numbers(selection: Any, rows: int) -> np.ndarray:
    """Those that an index, slice, index array or mask selects, at a cost by its own size."""
    if isinstance(selection, slice):
        return np.arange(*selection.indices(rows))
    if isinstance(selection, tuple) and len(selection) == 1:  # as from `np.nonzero`
        return row_numbers(selection[0], rows)
    if selection is Ellipsis:
        return np.arange(rows)
    index = np.atleast_1d(selection)
    if (
        isinstance(selection, tuple)
        or index.ndim > 1
        or (index.dtype.kind not in "biu" and len(index))
    ):
        found = f"{index.dtype} of shape {index.shape}"
        raise IndexError(f"expected a row, a slice, or one axis of rows or booleans, found {found}")
    if index.dtype.kind == "b":
        if len(index) != rows:
            raise IndexError(f"expected a mask of {rows} rows, found {len(index)}")
        return np.flatnonzero(index)
    if len(index) and not -rows <= int(index.min()) <= int(index.max()) < rows:
        raise IndexError(f"expected rows below {rows}, found {index.min()} to {index.max()}")
    return index.astype(np.int64) % max(rows, 1)


def detached(tree: Tree) -> Tree:
    """With copies of the objects in its arrays, of which indexing copies only the references."""

    def visit(array: Any) -> Any:
        if not (isinstance(array, np.ndarray) and array.dtype.hasobject):
            return array
        if array.dtype.names:
            return copy.deepcopy(array)
        items = array.ravel().tolist()
        if _IMMUTABLE.issuperset(map(type, items)):
            return array.copy()
        return objects(map(copy_of, items)).reshape(array.shape)

    return map_arrays(visit, tree)


def copy_of(value: Any, depth: int = 4) -> Any:
    """As `copy.deepcopy`, which is several times slower on what observations usually hold."""
    kind = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.number):
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if depth and kind is dict:
        return {key: copy_of(part, depth - 1) for key, part in value.items()}
    if depth and (kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make"))):
        return getattr(kind, "_make", kind)([copy_of(part, depth - 1) for part in value])
    return copy.deepcopy(value)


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
    if len({part.dtype for part in filled}) == 1:
        return np.concatenate(filled)
    return np.concatenate(filled, dtype=common_dtype(filled), casting="unsafe")


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """One that holds all their values. NumPy's own choice may round large integers."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    wide = [a for a in arrays if a.dtype.kind in "iu" and a.itemsize == 8 and a.size]
    if dtype.kind not in "fc" or not wide:
        return dtype
    low, high = min(int(a.min()) for a in wide), max(int(a.max()) for a in wide)
    if any(array.dtype.kind in "fc" for array in arrays):
        return dtype if max(-low, high) <= 2**53 else np.dtype(object)
    if high < 2**63:
        return np.dtype(np.int64)
    return np.dtype(np.uint64 if all((array >= 0).all() for array in arrays) else object)


def objects(values: Iterable[Any]) -> np.ndarray:
    """One axis of Python objects, whatever each of them holds."""
    return np.fromiter(values, object)


def column(values: list[Any]) -> np.ndarray:
    """One numeric array if that keeps every value, else an array of objects."""
    try:
        array = np.array(values)
    except ValueError:  # the shapes differ
        return objects(values)
    if array.dtype.kind not in "biufc":
        return objects(values)
    if array.dtype.kind in "fc" and array.itemsize >= 8 and (np.abs(array) >= 2**53).any():
        exact = np.array(values, object).ravel()
        if any(isinstance(v, int | np.integer) and abs(int(v)) > 2**53 for v in exact):
            return objects(values)
    return array
