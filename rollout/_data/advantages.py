"""Estimators of advantages over a `Rollout`: GAE and V-trace."""

from typing import Any

import numpy as np

from rollout._codec.fit import as_array
from rollout._data.links import accumulate
from rollout._data.transitions import Rollout


def gae(
    data: Rollout,
    values: Any,
    bootstrap_values: Any,
    gamma: float = 0.99,
    lam: float = 0.95,
    *,
    rewards: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Advantages and returns in the shape of the rewards, float32 if `values` is, else float64.

    `values` are those of `data.obs`, and `bootstrap_values` those of `data.bootstrap.obs`. A life
    that was truncated, or goes on past this rollout, is bootstrapped; one that terminated is not.
    `rewards` replace `data.reward`. Rewards of shape `[rows, k]` need `k` values for each row.
    Arguments may be arrays or CPU tensors.

    Raises:
        ValueError: There is not one value per reward, or `gamma` or `lam` is outside 0 to 1.
    """
    errors = _Errors(data, values, bootstrap_values, rewards, gamma, lam)
    advantages = errors.deltas
    accumulate(advantages, errors.next_row, np.full(len(data), gamma * lam, np.float64))
    return errors.result(advantages), errors.result(advantages + errors.values)


def vtrace(
    data: Rollout,
    values: Any,
    bootstrap_values: Any,
    log_ratios: Any,
    gamma: float = 0.99,
    lam: float = 1.0,
    *,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    rewards: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace's advantages for the policy gradient, and its value targets. The rest is as in `gae`.

    `log_ratios` is log(target / behaviour) of each row's action. The ratio is capped at `rho_max`
    where it weighs a row's error or advantage, and at `c_max` where it passes on later errors.
    The advantages are already weighted by it.

    Raises:
        ValueError: As in `gae`; or there is not one log ratio per row, or a cap is negative.
    """
    if not (rho_max >= 0 and c_max >= 0):
        raise ValueError(f"expected rho_max and c_max of 0 or more, found {rho_max} and {c_max}")
    errors = _Errors(data, values, bootstrap_values, rewards, gamma, lam)
    with np.errstate(over="ignore"):
        ratios = np.exp(_table("log_ratios", log_ratios, (len(data),)), dtype=np.float64)
    rho = np.minimum(ratios, rho_max)
    corrections = rho * errors.deltas
    accumulate(corrections, errors.next_row, gamma * lam * np.minimum(ratios[:, 0], c_max))
    advantages = rho * (errors.deltas + gamma * errors.of_next_rows(corrections))
    return errors.result(advantages), errors.result(corrections + errors.values)


class _Errors:
    """The one-step TD errors of a rollout. Its tables have a column for each part of the reward."""

    def __init__(
        self,
        data: Rollout,
        values: Any,
        bootstrap_values: Any,
        rewards: Any,
        gamma: float,
        lam: float,
    ) -> None:
        if not (0 <= gamma <= 1 and 0 <= lam <= 1):
            raise ValueError(f"expected gamma and lam from 0 to 1, found {gamma} and {lam}")
        rewards = np.asarray(as_array(data.reward if rewards is None else rewards), np.float64)
        parts = rewards.shape[1:2]
        if parts == (1,) and np.ndim(data.reward) == 1:  # a column, as a network gives it
            parts = ()
        last = data.bootstrap_rows
        self._shape = (len(data), *parts)
        self.next_row = np.ascontiguousarray(data.next_row, np.int64)
        self.values = _table("values", values, self._shape)
        next_values = self.of_next_rows(self.values)
        next_values[last] = _table("bootstrap_values", bootstrap_values, (len(last), *parts))
        next_values *= gamma
        next_values += _table("rewards", rewards, self._shape)
        self.deltas = np.subtract(next_values, self.values, out=next_values)

    def of_next_rows(self, table: np.ndarray) -> np.ndarray:
        """As float64, with zeros where there is no next row."""
        return np.concatenate([table, np.zeros((1, table.shape[1]))]).take(self.next_row, 0)

    def result(self, table: np.ndarray) -> np.ndarray:
        dtype = np.float32 if self.values.dtype == np.float32 else np.float64
        return table.astype(dtype, copy=False).reshape(self._shape)


def _table(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`values` with two axes. Where there are no rows, anything empty will do."""
    array = as_array(values)
    rows, width = (*shape, 1)[:2]
    if array.shape not in (shape, (rows, width)) and (rows or array.size):
        raise ValueError(f"expected {name} of shape {shape}, found {array.shape}")
    return array.reshape(rows, width)
