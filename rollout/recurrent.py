"""A recurrent policy's state, for each life."""

import numpy as np

from rollout import tree
from rollout.columns import form
from rollout.errors import Misfit
from rollout.tree import Tree


class States:
    """Each seat has two places, for even and odd steps.

    So the state that went with an observation is still there if the step from it is lost.
    """

    def __init__(self) -> None:
        self.arrays: Tree = None  # until the policy returns some
        self._life = np.empty(0, np.int64)  # whose state each place holds

    def check(self, state: Tree) -> None:
        if any(isinstance(leaf, tree.Ragged) for leaf in tree.leaves(state)):
            raise Misfit("expected arrays, found a Ragged").within("state")
        if self.arrays is not None and form(state) != form(self.arrays):
            raise Misfit(f"expected rows of {form(self.arrays)}, found {form(state)}").within(
                "state"
            )

    def read(self, seat: np.ndarray, life: np.ndarray, step: np.ndarray) -> Tree:
        """The state for these observations; zeros for a life that has none yet."""
        places = self._places(seat, step)
        state = tree.take(self.arrays, places)
        fresh = self._life[places] != life
        if fresh.any():
            for leaf in tree.leaves(state):
                leaf[fresh] = 0
        return state

    def write(self, seat: np.ndarray, life: np.ndarray, step: np.ndarray, state: Tree) -> None:
        """Keep the state for the observations after these."""
        if self.arrays is None:
            self.arrays = tree.take(state, slice(0))
            self._life = self._life[:0]
        places = self._places(seat, step + 1)
        self._life[places] = life
        self.arrays = tree.map_leaves(lambda kept, new: _put(kept, places, new), self.arrays, state)

    def _places(self, seat: np.ndarray, step: np.ndarray) -> np.ndarray:
        places = 2 * seat.astype(np.int64) + (step & 1)
        more = places.max(initial=-1) + 1 - len(self._life)
        if more > 0:
            more += len(self._life)
            self._life = np.append(self._life, np.full(more, -1))
            self.arrays = tree.map_leaves(lambda kept: zero_padded(kept, 0, more), self.arrays)
        return places


def zero_padded(array: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(array, [(before, after)] + [(0, 0)] * (array.ndim - 1))


def _put(kept: np.ndarray, places: np.ndarray, new: np.ndarray) -> np.ndarray:
    if kept.dtype != new.dtype:  # integer zeros at first must not round the floats that follow
        kept = kept.astype(np.result_type(kept, new), copy=False)
    kept[places] = new
    return kept
