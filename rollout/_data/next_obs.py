"""Stores a rollout's `next_obs` as the envs gave it, sharing memory with `obs` despite edits."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.blocks import copy_column
from rollout._codec.values import dump
from rollout._data.frame_blocks import unmap_block, view_of
from rollout._data.links import pick_successors, same_rows, tail_numbers
from rollout._os.pages import copy_on_write, lend, unmap_pages, worth_mapping
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit


class Successors:
    """Where the successor of each row is. It never changes.

    Attributes:
        obs: Holds the successors of the rows that have a next row.
        place: For each row, where in `obs`; or -1 if its successor is a tail.
        tail: For each row, the tail in which its life ends here.
    """

    def __init__(self, obs: Tree, place: np.ndarray, tail: np.ndarray) -> None:
        self.obs, self.place, self.tail = obs, place, tail

    @classmethod
    def among(cls, obs: Tree, next_row: np.ndarray) -> tuple[Tree, "Successors"]:
        """For rows whose successor is `obs[next_row]`. The returned `obs` replaces the given."""
        editable, kept = two_copies(obs)
        return editable, cls(kept, next_row.astype(np.int32), _tails(next_row))

    @classmethod
    def listed(cls, obs: Tree, rows: np.ndarray, next_row: np.ndarray) -> "Successors":
        """`obs` has the successors of `rows`, which are all those with a next row."""
        place = np.full(len(next_row), -1, np.int32)
        place[rows] = np.arange(len(rows))
        return cls(obs, place, _tails(next_row))

    def of(self, rows: np.ndarray, tails: Tree) -> Tree:
        """A copy of the successors of these rows, given the observations of the tails."""
        successors = self._picked(rows, self.obs, tails)
        self._after_reading(len(rows))
        return successors

    def _picked(self, rows: np.ndarray, own: Tree, tails: Tree) -> Tree:
        if (picked := pick_successors(own, tails, self.place, self.tail, rows)) is not None:
            return picked
        place = self.place[rows]
        last = place < 0
        outer = self.tail[rows[last]]
        if len(outer) == len(rows):
            return tree.select(tails, outer)
        if own is None or isinstance(own, Mapping | tuple):
            return tree.map_leaves(partial(self._picked, rows), own, tails)
        both = tree.join([own[place[~last]], tails[outer]])
        return tree.select(both, np.argsort(np.argsort(last, kind="stable")))

    def equal(self, rows: np.ndarray, tails: Tree, obs: Tree, at: np.ndarray) -> bool:
        """Whether the successors of these rows are exactly `obs[at]`."""
        place = self.place[rows]
        last = place < 0
        inner = same(self.obs, place[~last], obs, at[~last])
        self._after_reading(len(rows))
        return inner and same(tails, self.tail[rows[last]], obs, at[last])

    def _after_reading(self, rows: int) -> None:
        if 2 * rows >= len(self.place):  # it takes time by the size of the whole
            tree.map_arrays(unmap_pages, self.obs)
            tree.map_arrays(unmap_block, self.obs)


def _tails(next_row: np.ndarray) -> np.ndarray:
    return tail_numbers(np.ascontiguousarray(next_row, np.int64))


def two_copies(obs: Tree, unshared: bool = False) -> tuple[Tree, Tree]:
    """One for the caller to edit and one to keep. If they are large, they share their pages.

    If nobody else has `obs`, it can be one of the two.
    """
    if type(obs) is np.ndarray:
        return _two_copies(obs, unshared)
    kept: list[Any] = []

    def split(array: Any) -> Any:
        editable, own = _two_copies(array, unshared)
        kept.append(own)
        return editable

    editable, copies = tree.map_arrays(split, obs), iter(kept)
    return editable, tree.map_arrays(lambda _: next(copies), obs)


def _two_copies(array: Any, unshared: bool) -> tuple[Any, Any]:
    if not isinstance(array, np.ndarray):
        return array, array  # a tensor in place of `obs`, which is never taken for a successor
    if array.dtype.hasobject:
        return array.copy(), tree.detached(array)
    if not array.flags.writeable:  # as those in Ray's object store
        return array, array
    if (view := view_of(array)) is not None:
        return view, array
    if not worth_mapping(array.nbytes):
        return copy_column(array), array if unshared and array.flags.owndata else array.copy()
    if (shared := lend(array)) is None:
        with copy_on_write():
            array = array.copy()
        shared = lend(array)
    return array.copy() if shared is None else shared, array


def _form(array: np.ndarray) -> tuple[np.dtype, tuple[int, ...]]:
    return array.dtype, array.shape[1:]


def same(left: Tree, left_rows: np.ndarray, right: Tree, right_rows: np.ndarray) -> bool:
    if not len(left_rows):
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping) and list(left) == list(right):
        return all(same(left[key], left_rows, right[key], right_rows) for key in left)
    if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
        return all(same(a, left_rows, b, right_rows) for a, b in zip(left, right, strict=True))
    if isinstance(left, Ragged) and isinstance(right, Ragged):
        left, right = left[left_rows], right[right_rows]
        items = np.arange(left.offsets[-1])
        alike = np.array_equal(left.offsets, right.offsets)
        return alike and same(left.values, items, right.values, items)
    if not (isinstance(left, np.ndarray) and isinstance(right, np.ndarray)):
        return False
    if _form(left) != _form(right):
        return False
    if left.dtype.hasobject:
        return all(map(_same_object, left[left_rows].flat, right[right_rows].flat))
    return same_rows(left, left_rows.astype(np.int64), right, right_rows.astype(np.int64))


def _same_object(left: Any, right: Any) -> bool:
    try:
        return left is right or dump(left) == dump(right)
    except Misfit:
        return False
