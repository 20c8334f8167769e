"""Pads batches to a few shapes, since JAX compiles a function anew for each."""

from bisect import bisect_left
from typing import Any

import jax
import numpy as np

from rollout._tree import Ragged, Tree
from rollout.errors import Misfit

jax.tree_util.register_pytree_node(
    Ragged, lambda ragged: ((ragged.values, ragged.offsets), None), lambda _, parts: Ragged(*parts)
)


class Padding:
    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._items_per_row: dict[tuple[Any, ...], int] = {}  # by the path of a Ragged

    def size(self, rows: int) -> int:
        """A collector's first batch has every env, and later ones are parts of that."""
        if not self._sizes:
            self._sizes = [-(-max(rows, 1) // parts) for parts in (16, 4, 2, 1)]
        if rows > self._sizes[-1]:
            self._sizes.append(max(rows, 2 * self._sizes[-1], 16))
        return self._sizes[bisect_left(self._sizes, rows)]

    def padded(self, tree: Tree, size: int, path: tuple[Any, ...] = ()) -> Tree:
        """The last row is repeated, so that masks stay valid. Text and objects become None."""

        def pad(keys: tuple[Any, ...], leaf: Any) -> Any:
            if not isinstance(leaf, Ragged):
                return _with_rows(leaf, size) if leaf.dtype.kind in "biufc" else None
            where, needed = path + keys, max(1, -(-int(leaf.offsets[-1]) // size))
            items = max(self._items_per_row.get(where, 1), 1 << (needed - 1).bit_length())
            self._items_per_row[where] = items
            values = self.padded(leaf.values, size * items, (*where, "values"))
            return Ragged(values, _with_rows(leaf.offsets, size + 1))

        if type(tree) is np.ndarray:
            return pad((), tree)
        return jax.tree_util.tree_map_with_path(pad, tree, is_leaf=_is_ragged)


def unpadded(tree: Tree, rows: int, size: int | None, name: str) -> Tree:
    """The first `rows` of `size`, as NumPy arrays."""

    def trim(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            offsets = unpadded(leaf.offsets, rows + 1, size and size + 1, f"{name}.offsets")
            return Ragged(unpadded(leaf.values, offsets[-1], None, f"{name}.values"), offsets)
        array = np.asarray(leaf)
        if size is not None and array.shape[:1] != (size,):
            raise Misfit(f"expected {size} rows, found shape {array.shape}").within(name)
        return array[:rows].astype(np.float32 if array.dtype == jax.numpy.bfloat16 else array.dtype)

    return jax.tree_util.tree_map(trim, tree, is_leaf=_is_ragged)


def _with_rows(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    if not len(array):
        return np.zeros((size, *array.shape[1:]), array.dtype)
    return array.take(np.arange(size), 0, mode="clip")


def _is_ragged(value: Any) -> bool:
    return isinstance(value, Ragged)
