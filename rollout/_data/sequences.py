"""A rollout's lives cut into sequences of one length, for recurrent learners."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rollout import _tree as tree
from rollout._codec.fit import as_array
from rollout._data.counts import count
from rollout._data.links import cut_sequences
from rollout._data.snapshots import restored
from rollout._data.table import lazy
from rollout._tree import Ragged, Tree
from rollout.errors import UsageError

if TYPE_CHECKING:
    from rollout._data.transitions import Rollout

#: The key in `extras` of the states that the policy was given: a `Ragged` of one or none per row.
STATE_KEY = "policy_state"


def sequences(data: "Rollout", length: int, burn_in: int = 0) -> "Sequences":
    """Each row is in one sequence of up to `length` rows of its life, after `burn_in` others."""
    length, burn_in = count("length", length), count("burn_in", burn_in, least=0)
    kept = _kept_states(data)
    has_state = np.ones(len(data), bool) if kept is None else kept.lengths > 0
    next_row = np.ascontiguousarray(data.next_row, np.int64)
    return Sequences(data, *cut_sequences(next_row, has_state, length, burn_in), burn_in)


def _column(name: str) -> Any:
    return lazy(lambda self: self.take(getattr(self._data, name)))


class Sequences:
    """Columns of the shape `[sequences, burn_in + length]`, from `Rollout.sequences`.

    It has the rollout's `obs`, `action`, `reward`, `next_obs`, `extras` and other columns. Each is
    copied on first use, as by `take`.

    Attributes:
        rows: The rollout's row in each place, or -1 for padding.
        first_rows: The first row of each sequence, with its burn-in.
    """

    def __init__(self, data: "Rollout", rows: np.ndarray, first_rows: np.ndarray, burn_in: int):
        self._data = data
        self.rows = rows
        self.first_rows = first_rows
        self.burn_in = burn_in

    obs = _column("obs")
    action = _column("action")
    reward = _column("reward")
    next_obs = _column("next_obs")
    terminated = _column("terminated")
    truncated = _column("truncated")
    env_id = _column("env_id")
    agent = _column("agent")
    t = _column("t")
    life = _column("life")
    step = _column("step")
    infos = _column("infos")
    global_state = _column("global_state")
    next_global_state = _column("next_global_state")

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<Sequences of shape {self.rows.shape}>"

    def __getitem__(self, selection: Any) -> "Sequences":
        """Those that an index, slice, index array or mask selects, at a cost by their own size."""
        numbers = tree.row_numbers(selection, len(self))
        return Sequences(self._data, self.rows[numbers], self.first_rows[numbers], self.burn_in)

    @lazy
    def valid(self) -> np.ndarray:
        """The places that hold a row."""
        return self.rows >= 0

    @lazy
    def mask(self) -> np.ndarray:
        """The places to learn from: neither padding nor burn-in."""
        return (self.rows >= 0) & (np.arange(self.rows.shape[1]) >= self.burn_in)

    @lazy
    def extras(self) -> dict[str, Any]:
        extras = dict(self._data.extras)
        if _kept_states(self._data) is not None:
            del extras[STATE_KEY]
        return self.take(extras)

    @lazy
    def state(self) -> Any:
        """The state that the policy was given at `first_rows`, in the containers that it uses.

        It needs `Collector(..., state_every=length)`.
        """
        kept = _kept_states(self._data)
        if kept is None or not ((states := kept[self.first_rows]).lengths == 1).all():
            length = self.rows.shape[1] - self.burn_in
            raise UsageError(
                "the policy's state was not kept where these sequences start: collect with a "
                f"recurrent policy and Collector(..., state_every={length}), and select "
                "sequences rather than rows"
            )
        return restored(self._data.containers, tree.detached(states.values))

    @lazy
    def _padded_rows(self) -> np.ndarray:
        return np.where(self.rows < 0, self.first_rows[:, None], self.rows)

    def take(self, column: Tree) -> Tree:
        """Anything with an entry per row of the rollout, such as advantages, in this shape.

        Padding repeats the sequence's first row, so that it is valid input for a network. A
        `Ragged` becomes a `Ragged` of sequences, whose `values` has a row for each place.
        """
        rows = self._padded_rows

        def gather(leaf: Any) -> Any:
            if len(leaf) != len(self._data):
                raise ValueError(f"expected {len(self._data)} rows, found {len(leaf)}")
            if isinstance(leaf, Ragged):
                return Ragged(leaf[rows.ravel()], np.arange(len(rows) + 1) * rows.shape[1])
            return leaf[rows] if hasattr(leaf, "detach") else as_array(leaf).take(rows, 0)

        return tree.detached(tree.map_leaves(gather, column))


def _kept_states(data: "Rollout") -> Ragged | None:
    kept = data.extras.get(STATE_KEY)
    return kept if isinstance(kept, Ragged) else None
