"""The contenders, one module per library, each imported only in the process that times it.

A contender is a generator function of a workload and its own settings. It builds its envs, then
steps them for ever, yielding the number of real transitions that each turn gave.
"""

from collections.abc import Iterator

import numpy as np

Counts = Iterator[int]


def without_filler(terminated: np.ndarray, truncated: np.ndarray) -> int:
    """Count a batch from envs that reset on the next step, where each end costs one row."""
    return len(terminated) - int(np.count_nonzero(terminated | truncated))
