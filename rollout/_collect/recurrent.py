"""A recurrent policy's state, for each life."""

from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._collect.state_index import StateIndex
from rollout._data.rows import Rows
from rollout._data.snapshots import Containers, containers_of, form, restored
from rollout._data.tails import zero_rows
from rollout._tree import Tree
from rollout.errors import Misfit


class States:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.arrays: Tree = None  # a row per place; None until the policy returns some
        self.places = StateIndex()
        self.containers: Containers = None
        self._form: Any = None

    def check(self, state: Tree, as_returned: Any) -> None:
        found = form(state)
        if self.arrays is None:
            if any(isinstance(leaf, tree.Ragged) for leaf in tree.leaves(state)):
                raise Misfit("expected arrays, found a Ragged").within("state")
            try:
                self.containers = containers_of(as_returned)
                restored(self.containers, state)
            except TypeError as error:
                problem = f"expected containers that can be built from their items, found: {error}"
                raise Misfit(problem).within("state") from error
            self._form = found
        elif found != self._form:
            raise Misfit(f"expected rows of {self._form}, found {found}").within("state")

    def read(self, rows: Rows, ahead: int = 0) -> Tree:
        """The state for these observations; zeros for a life that has none yet."""
        return self.at(self.places.find(rows, ahead))

    def at(self, places: np.ndarray) -> Tree:
        return tree.map_leaves(lambda kept: kept.take(places, 0), self.arrays)

    def load(self, rows: Rows, state: Tree, containers: Containers, ahead: int) -> None:
        """Put back what `read` gave."""
        self.containers, self._form = containers, form(state)
        self.write(rows, state, ahead)

    def write(self, rows: Rows, state: Tree, ahead: int = 1) -> None:
        """Keep the state for the observations after these."""
        places, needed = self.places.claim(rows, ahead), len(self.places)

        def put(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
            if len(kept) < needed:
                kept = np.concatenate([kept, zero_rows(kept, 2 * needed - len(kept))])
            if kept.dtype != new.dtype:  # integer zeros at first must not round later floats
                kept = kept.astype(tree.common_dtype([kept, new]), copy=False)
            kept[places] = new
            return kept

        arrays = tree.take(state, slice(0)) if self.arrays is None else self.arrays
        self.arrays = tree.map_leaves(put, arrays, state)
