"""What a rollout holds for the last row of each life: its successor, and maybe a whole episode."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.columns import form
from rollout._tree import Tree

C = TypeVar("C", bound="Columns")


@dataclass(eq=False)
class Columns:
    """A dataclass whose fields all have one row each. A selection of it shares nothing."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self: C, selection: Any) -> C:
        rows = tree.row_numbers(selection, len(self))
        columns = (getattr(self, f.name) for f in fields(self))
        return type(self)(
            *(c.take(rows) if isinstance(c, Infos) else tree.select(c, rows) for c in columns)
        )

    @classmethod
    def join(cls: type[C], parts: Sequence[C]) -> C:
        def joined(columns: list[Any]) -> Any:
            if isinstance(columns[0], Infos):
                return Infos([blob for infos in columns for blob in infos.blobs])
            return tree.join(columns)

        parts = [part for part in parts if len(part)] or parts[:1]
        return cls(*(joined([getattr(part, f.name) for part in parts]) for f in fields(cls)))


@dataclass(eq=False)
class Episodes(Columns):
    """One entry per life that ended by itself. Returns and lengths count all of the life."""

    env_id: np.ndarray
    agent: np.ndarray
    life: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    infos: Infos  # of the final step

    @classmethod
    def of(cls, outcomes: Any, rows: np.ndarray) -> "Episodes":
        """Those that ended on these rows of a table like `Batch.outcomes`."""
        names = "env_id", "agent", "life", "returns", "step", "terminated"
        columns: list[Any] = [getattr(outcomes, name)[rows] for name in names]
        return cls(*columns, outcomes.infos.take(rows))  # type: ignore[call-arg]

    @classmethod
    def empty(cls) -> "Episodes":
        ids, reals, flags = np.empty(0, np.int64), np.empty(0), np.empty(0, bool)
        return cls(ids, ids, ids, reals, ids, flags, Infos([]))

    def __len__(self) -> int:
        return len(self.env_id)


@dataclass(eq=False)
class Tails(Columns):
    """The successors that are in no row: one for each row whose `next_row` is -1, in row order."""

    obs: Any
    state: Any  # the policy's recurrent state in plain dicts and tuples, or None
    infos: Infos
    agent_ids: np.ndarray
    origin: Any = 0  # names the pool, since pools with one seed have the same life ids
    # Neither is stored per row, so a selection loses those of a successor that it leaves out.
    state_lost: Any = False
    infos_lost: Any = False

    def __post_init__(self) -> None:
        self.origin = np.full(len(self), self.origin, np.int64)
        self.state_lost = np.full(len(self), self.state_lost, bool)
        self.infos_lost = np.full(len(self), self.infos_lost, bool)

    def __len__(self) -> int:
        return len(self.agent_ids)

    @classmethod
    def join(cls, parts: Sequence["Tails"]) -> "Tails":
        joined = super().join([replace(part, state=None) for part in parts])
        joined.state, misfits = join_states([(len(part), part.state) for part in parts])
        joined.state_lost |= misfits
        return joined

    def of_lives(self, numbers: np.ndarray, obs: Any, earlier: np.ndarray) -> "Tails":
        """Tails with `obs` for the lives of these, which stop at an `earlier` step or the same."""
        state = None
        if not (len(earlier) and earlier.all()):
            state = tree.select(self.state, numbers)
            for leaf in tree.leaves(state) if earlier.any() else ():
                leaf[earlier] = 0
        pairs = zip(numbers.tolist(), earlier.tolist(), strict=True)
        return Tails(
            obs,
            state,
            Infos([b"" if lost else self.infos.blobs[number] for number, lost in pairs]),
            tree.select(self.agent_ids, numbers),
            self.origin[numbers],
            self.state_lost[numbers] | (earlier & (self.state is not None)),
            self.infos_lost[numbers] | earlier,
        )


def join_states(parts: Sequence[tuple[int, Tree]]) -> tuple[Tree, np.ndarray]:
    """Join states of so many rows each, in the form of the last; None stands for zeros.

    Also returns which rows had a state of another form, as from another policy, and lost it.
    """
    model = latest_state(parts)
    fits = [state is not None and form(state) == form(model) for _, state in parts]
    lost = [state is not None and not fit for (_, state), fit in zip(parts, fits, strict=True)]
    states = [
        state if fit else tree.map_leaves(partial(zero_rows, rows=rows), model)
        for (rows, state), fit in zip(parts, fits, strict=True)
    ]
    return tree.join(states or [None]), np.repeat(
        np.array(lost, bool), np.array([n for n, _ in parts], int)
    )


def latest_state(parts: Sequence[tuple[int, Tree]]) -> Tree:
    """The last that has rows, or else the last that is not None."""
    given = sorted((part for part in parts if part[1] is not None), key=lambda part: part[0] > 0)
    return given[-1][1] if given else None


def zero_rows(like: np.ndarray, rows: int) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), like.dtype)
