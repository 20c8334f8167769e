"""A rollout's global states: each is stored once, however many rows have it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout import _tree as tree
from rollout._data.next_obs import same
from rollout._tree import Ragged, Tree

_COLUMNS = ("global_state", "next_global_state")


@dataclass(frozen=True, eq=False)
class GlobalStates:
    """`values` has those in use, in the order in which the rows first use them."""

    values: Tree
    numbers: np.ndarray  # for each row: where its state is in `values`, and where its next

    @classmethod
    def of(cls, values: Tree, at: np.ndarray, next_at: np.ndarray) -> "GlobalStates":
        """With a copy of those `values` that the rows use."""
        pairs = np.column_stack([at, next_at]).ravel()
        used, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        order = np.argsort(first)
        return cls(tree.select(values, used[order]), np.argsort(order)[inverse].reshape(-1, 2))

    @classmethod
    def join(cls, parts: Sequence["GlobalStates | None"], order: np.ndarray) -> Any:
        """The rows of all `parts`, in this `order`. None if they have none."""
        given = [part for part in parts if part is not None]
        if not given:
            return None
        if len(given) < len(parts):
            found = f"{len(given)} of {len(parts)}"
            raise ValueError(f"expected a global state in every rollout or none, found {found}")
        starts = np.cumsum([0] + [part.numbers.max(initial=-1) + 1 for part in given])
        numbers = np.concatenate([p.numbers + at for p, at in zip(given, starts, strict=False)])
        return cls.of(tree.join([part.values for part in given]), *numbers[order].T)

    def __getitem__(self, rows: np.ndarray) -> "GlobalStates":
        return self.of(self.values, *self.numbers[rows].T)

    def column(self, name: str, rows: np.ndarray) -> Tree:
        return tree.select(self.values, self.numbers[rows, _COLUMNS.index(name)])

    def equal(self, name: str, column: Tree) -> bool:
        numbers = self.numbers[:, _COLUMNS.index(name)]
        return same(self.values, numbers, column, np.arange(len(numbers)))

    def to_columns(self) -> dict[str, Any]:
        """As columns with an entry per row: a state lies with the first row that uses it."""
        used_so_far = np.maximum.accumulate(self.numbers.max(1) + 1)
        states = Ragged(self.values, np.append(0, used_so_far))
        return {"global_states": states, "global_state_numbers": self.numbers}

    @classmethod
    def pop_from(cls, columns: dict[str, Any]) -> "GlobalStates | None":
        if "global_states" not in columns:
            return None
        return cls(columns.pop("global_states").values, columns.pop("global_state_numbers"))
