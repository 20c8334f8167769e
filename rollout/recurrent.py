"""A recurrent policy's state, for each life."""

from typing import Any

import numpy as np

from rollout import tree
from rollout._places import Places
from rollout._rows import Rows
from rollout.columns import form
from rollout.errors import Misfit
from rollout.tree import Tree


class States:
    def __init__(self) -> None:
        self.arrays: Tree = None  # a row per place; None until the policy returns some
        self.places = Places()
        self._form: Any = None

    def check(self, state: Tree) -> None:
        found = form(state)
        if self.arrays is None:
            if any(isinstance(leaf, tree.Ragged) for leaf in tree.leaves(state)):
                raise Misfit("expected arrays, found a Ragged").within("state")
            self._form = found
        elif found != self._form:
            raise Misfit(f"expected rows of {self._form}, found {found}").within("state")

    def read(self, rows: Rows) -> Tree:
        """The state for these observations; zeros for a life that has none yet."""
        return self.at(self.places.find(rows))

    def at(self, places: np.ndarray) -> Tree:
        return tree.map_leaves(lambda kept: kept.take(places, 0), self.arrays)

    def write(self, rows: Rows, state: Tree) -> None:
        """Keep the state for the observations after these."""
        places, needed = self.places.claim(rows), len(self.places)

        def put(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
            if len(kept) < needed:
                kept = zero_padded(kept, 0, 2 * needed - len(kept))
            if kept.dtype != new.dtype:  # integer zeros at first must not round later floats
                kept = kept.astype(np.result_type(kept, new), copy=False)
            kept[places] = new
            return kept

        arrays = tree.take(state, slice(0)) if self.arrays is None else self.arrays
        self.arrays = tree.map_leaves(put, arrays, state)


def zero_padded(array: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(array, [(before, after)] + [(0, 0)] * (array.ndim - 1))
