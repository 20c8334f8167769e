"""`state_every`: keeps the state that a policy was given, on the rows where sequences start."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._collect.recurrent import States
from rollout._data.links import cut_sequences
from rollout._data.rows import Rows
from rollout._data.sequences import STATE_KEY
from rollout._data.tails import zero_rows
from rollout._data.transitions import Rollout
from rollout._tree import Ragged, Tree
from rollout.errors import Misfit


class StateKeeper:
    def __init__(self, every: int, is_turn_based: Callable[[], object]) -> None:
        self._every = every
        self._is_turn_based = is_turn_based

    def add(
        self, extras: dict[str, Any], rows: Rows, depths: np.ndarray, states: States, returned: Tree
    ) -> None:
        """`depths` counts each life's earlier rows in this call. `states` is not yet updated."""
        if STATE_KEY in extras:
            raise Misfit(f"expected no key {STATE_KEY!r} with state_every").within("extras")
        if returned is None:
            return
        # Any move may turn out to be open when the call ends, and so be first in the next call.
        due = depths % (1 if self._is_turn_based() else self._every) == 0
        if states.arrays is None:
            given = tree.map_leaves(partial(zero_rows, rows=int(due.sum())), returned)
        else:
            given = states.at(states.places.find(rows, 0)[due])
        extras[STATE_KEY] = Ragged.from_lengths(given, due)

    def trim(self, data: Rollout) -> None:
        """Drop the states of moves that were kept in vain."""
        if STATE_KEY in data.extras and self._is_turn_based():
            kept, due = data.extras[STATE_KEY], np.zeros(len(data), bool)
            due[cut_sequences(data.next_row, kept.lengths > 0, self._every, 0)[1]] = True
            data.extras[STATE_KEY] = Ragged.from_lengths(kept[due].values, kept.lengths * due)
