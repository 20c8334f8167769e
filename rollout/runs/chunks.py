"""How many steps to ask of a collector at a time."""

from typing import Any

import cloudpickle
import numpy as np

from rollout import _tree as tree
from rollout._tree import Ragged

AIM_BYTES = 8 << 20  # larger chunks are no faster
MOST_BYTES = 128 << 20
# A chunk ends with a wait for the slowest env, and stores one more observation of every env.
_WORTHWHILE_STEPS = 32
_ROW_BYTES = 200  # the other columns, and the collector's own state
_ORDERED_ROWS, _ORDERED_STEPS = 1024, 8  # an ordered chunk grows to the larger of these


class Chunks:
    """Aims at chunks that take no more than `seconds`, and hold `AIM_BYTES` for each actor.

    If that is only a few steps, they may hold up to `MOST_BYTES`. The batches of an ordered pool
    depend on where chunks end, so there the clock has no say.
    """

    def __init__(self, seconds: float, ordered: bool, actors: int = 1) -> None:
        self.steps = 1
        self.rows_per_step = 1.0
        self._seconds = seconds
        self._ordered = ordered
        self._aim_bytes = actors * AIM_BYTES

    def learn(self, data: Any, steps: int, seconds: float) -> None:
        """Size the next chunk from one of `steps` steps, which took `seconds`."""
        self.rows_per_step = max(rows_of(data) / steps, 1)
        step_bytes = max(bytes_of(data) / steps, 1)
        aim = max(self._aim_bytes, _WORTHWHILE_STEPS * step_bytes)
        by_memory = min(aim, MOST_BYTES) / step_bytes
        if self._ordered:
            by_time = max(_ORDERED_STEPS, _ORDERED_ROWS / self.rows_per_step)
        else:
            by_time = steps * self._seconds / seconds
        self.steps = max(1, int(min(by_time, by_memory, 8 * steps)))


def by_role(result: Any) -> dict[Any, Any]:
    """A collector's result as a dict, whose one role is None if the pool has none."""
    return result if isinstance(result, dict) else {None: result}


def rows_of(data: Any) -> int:
    return sum(map(len, by_role(data).values()))


def bytes_of(data: Any) -> int:
    """About what it takes to collect and hold these rows."""
    columns = tuple((d.obs, d.action, d.extras, d.infos) for d in by_role(data).values())
    return rows_of(data) * _ROW_BYTES + _bytes(columns)


def _bytes(value: Any) -> int:
    return sum(map(_leaf_bytes, tree.leaves(value)))


def _leaf_bytes(leaf: np.ndarray | Ragged) -> int:
    if isinstance(leaf, Ragged):
        return _bytes(leaf.values)
    if not leaf.dtype.hasobject or not len(leaf):
        return leaf.nbytes
    sample = leaf[:: len(leaf) // 4 + 1]
    return len(cloudpickle.dumps(sample)) * len(leaf) // len(sample)
