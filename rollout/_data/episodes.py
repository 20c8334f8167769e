"""`Episodes`: the return and length of each life that has ended."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.scores import scores_of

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
    """One entry per life that ended by itself. Returns and lengths count all of the life.

    Attributes:
        env_id: Its env.
        agent: Its slot there.
        life: Its id.
        returns: The sum of its rewards.
        lengths: Its steps.
        terminated: False if it was truncated.
        infos: That of its final step.
        scores: What the env's monitor reported, or else `returns`; see docs/rollouts.md.
        row: Where it ended in its rollout, or -1.
    """

    __module__ = "rollout"  # so that pickles name no private module

    env_id: np.ndarray
    agent: np.ndarray
    life: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    infos: Infos
    scores: np.ndarray
    row: np.ndarray

    @classmethod
    def of(cls, outcomes: Any, rows: np.ndarray) -> "Episodes":
        """Those that ended on these rows of a table like `Batch.outcomes`."""
        names = "env_id", "agent", "life", "returns", "step", "terminated"
        columns: list[Any] = [getattr(outcomes, name)[rows] for name in names]
        infos = outcomes.infos.take(rows)
        scores = scores_of(outcomes.returns[rows], infos, outcomes._monitored[rows])
        return cls(*columns, infos, scores, np.full(len(rows), -1))  # type: ignore[call-arg]

    @classmethod
    def empty(cls) -> "Episodes":
        ids, reals, flags = np.empty(0, np.int64), np.empty(0), np.empty(0, bool)
        return cls(ids, ids, ids, reals, ids, flags, Infos([]), reals, ids)

    def with_unplayed(self, others: Sequence["Episodes"]) -> "Episodes":
        """These, and then the entries of length 0 among `others`, in an order free of timing."""
        found = [each[each.lengths == 0] for each in others if not each.lengths.all()]
        if not found:
            return self
        unplayed = Episodes.join(found)
        return Episodes.join([self, unplayed[np.lexsort((unplayed.life, unplayed.env_id))]])

    def __len__(self) -> int:
        return len(self.env_id)
