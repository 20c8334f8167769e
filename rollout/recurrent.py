"""A recurrent policy's state, for each life."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rollout import tree
from rollout._places import Places
from rollout._rows import Rows
from rollout.columns import form
from rollout.containers import Containers, containers_of, restored
from rollout.errors import Misfit
from rollout.tree import Tree


class States:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.arrays: Tree = None  # a row per place; None until the policy returns some
        self.places = Places()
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
                kept = np.concatenate([kept, _zeros(kept, 2 * needed - len(kept))])
            if kept.dtype != new.dtype:  # integer zeros at first must not round later floats
                kept = kept.astype(tree.common_dtype([kept, new]), copy=False)
            kept[places] = new
            return kept

        arrays = tree.take(state, slice(0)) if self.arrays is None else self.arrays
        self.arrays = tree.map_leaves(put, arrays, state)


def join_states(parts: Sequence[tuple[int, Tree]]) -> tuple[Tree, np.ndarray]:
    """Join states of so many rows each, in the form of the last; None stands for zeros.

    Also returns which rows had a state of another form, as from another policy, and lost it.
    """
    model = latest_state(parts)
    fits = [state is not None and form(state) == form(model) for _, state in parts]
    lost = [state is not None and not fit for (_, state), fit in zip(parts, fits, strict=True)]
    states = [
        state if fit else tree.map_leaves(partial(_zeros, rows=rows), model)
        for (rows, state), fit in zip(parts, fits, strict=True)
    ]
    return tree.join(states or [None]), np.repeat(
        np.array(lost, bool), np.array([n for n, _ in parts], int)
    )


def latest_state(parts: Sequence[tuple[int, Tree]]) -> Tree:
    """The last that has rows, or else the last that is not None."""
    given = sorted((part for part in parts if part[1] is not None), key=lambda part: part[0] > 0)
    return given[-1][1] if given else None


def _zeros(like: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), like.dtype)
