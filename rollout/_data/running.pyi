from typing import Any

import numpy as np

from rollout._data.transitions import Rollout

def add_rows(
    values: np.ndarray, seen: int, mean: np.ndarray, var: np.ndarray
) -> tuple[np.ndarray, np.ndarray]: ...
def life_table(data: Rollout) -> np.ndarray: ...
def continue_lives(
    table: np.ndarray, returns: np.ndarray, kept: dict[Any, Any], gamma: float
) -> tuple[np.ndarray, list[Any]]: ...
def keep_lives(table: np.ndarray, returns: np.ndarray, kept: dict[Any, Any]) -> int: ...
