"""How many steps to ask of a collector at a time."""

from typing import Any

import cloudpickle
import numpy as np

from rollout import tree
from rollout.transitions import Rollout
from rollout.tree import Ragged

MOST_BYTES = 32 << 20
_ROW_BYTES = 200  # the other columns, and the collector's books
_ORDERED_ROWS, _ORDERED_STEPS = 1024, 8  # an ordered chunk grows to the larger of these


class Chunks:
    """Aims at chunks that take `seconds` and hold no more than `MOST_BYTES`.

    The batches of an `ordered` pool depend on where chunks end, so there the clock has no say.
    """

    def __init__(self, seconds: float, ordered: bool) -> None:
        self.steps = 1
        self.rows_per_step = 1.0
        self._seconds = seconds
        self._ordered = ordered

    def learn(self, data: Any, steps: int, seconds: float) -> None:
        """Size the next chunk from one of `steps` steps, which took `seconds`."""
        parts = by_role(data).values()
        self.rows_per_step = max(sum(map(len, parts)) / steps, 1)
        by_memory = steps * MOST_BYTES / max(sum(map(_rollout_bytes, parts)), 1)
        if self._ordered:
            by_time = max(_ORDERED_STEPS, _ORDERED_ROWS / self.rows_per_step)
        else:
            by_time = steps * self._seconds / seconds
        self.steps = max(1, int(min(by_time, by_memory, 8 * steps)))


def by_role(result: Any) -> dict[Any, Any]:
    """A collector's result as a dict, whose one role is None if the pool has none."""
    return result if isinstance(result, dict) else {None: result}


def _rollout_bytes(data: Rollout) -> int:
    return len(data) * _ROW_BYTES + _bytes((data.obs, data.action, data.extras, data.infos))


def _bytes(value: Any) -> int:
    return sum(map(_leaf_bytes, tree.leaves(value)))


def _leaf_bytes(leaf: np.ndarray | Ragged) -> int:
    if isinstance(leaf, Ragged):
        return _bytes(leaf.values)
    if not leaf.dtype.hasobject or not len(leaf):
        return leaf.nbytes
    sample = leaf[:: len(leaf) // 4 + 1]
    return len(cloudpickle.dumps(sample)) * len(leaf) // len(sample)
