"""Generalised advantage estimation over a `Rollout`."""

from typing import Any

import numpy as np

from rollout._codec.fit import as_array
from rollout._data.links import accumulate
from rollout._data.transitions import Rollout


def gae(
    data: Rollout, values: Any, bootstrap_values: Any, gamma: float = 0.99, lam: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """Advantages and returns, float32 if `values` is, else float64.

    `values` are those of `data.obs`, and `bootstrap_values` those of `data.bootstrap.obs`. A life
    that was truncated, or goes on past this rollout, is bootstrapped; one that terminated is not.

    Raises:
        ValueError: There is not one value per row, or `gamma` or `lam` is outside 0 to 1.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ValueError(f"expected gamma and lam from 0 to 1, found {gamma} and {lam}")
    rows = data.bootstrap_rows
    values = _one_per_row("values", values, len(data))
    next_values = np.append(values, 0.0)[data.next_row]  # -1 picks the 0
    next_values[rows] = _one_per_row("bootstrap_values", bootstrap_values, len(rows))
    advantages = np.asarray(data.reward, np.float64) + gamma * next_values.astype(float) - values
    accumulate(advantages, np.ascontiguousarray(data.next_row, np.int64), gamma * lam)
    dtype = np.float32 if values.dtype == np.float32 else np.float64
    return advantages.astype(dtype, copy=False), (advantages + values).astype(dtype, copy=False)


def _one_per_row(name: str, values: Any, rows: int) -> np.ndarray:
    array = as_array(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"expected {name} of shape ({rows},), found {array.shape}")
    return array.reshape(rows)
