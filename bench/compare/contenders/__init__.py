"""The contenders, one module per library, each imported only in the process that times it.

A contender is a generator function of a workload and its own settings. It builds its envs, then
steps them for ever, yielding the number of real transitions that each turn gave.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

Counts = Iterator[int]


def without_filler(terminated: np.ndarray, truncated: np.ndarray) -> int:
    """Count a batch from envs that reset on the next step, where each end costs one row."""
    return len(terminated) - int(np.count_nonzero(terminated | truncated))


def arrays_in(obs: Any) -> list[np.ndarray]:
    """Those of numbers."""
    if isinstance(obs, dict | tuple):
        parts = obs.values() if isinstance(obs, dict) else obs
        return [array for part in parts for array in arrays_in(part)]
    return [obs] if isinstance(obs, np.ndarray) and obs.dtype != object else []


def moderate_steps(obs: Any, num_envs: int) -> int:
    """As many as keep a rollout of such observations at a moderate size."""
    row_bytes = sum(array[0].nbytes for array in arrays_in(obs))
    return min(128, max(4, 2**27 // (row_bytes * num_envs)))
