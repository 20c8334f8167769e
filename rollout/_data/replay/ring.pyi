from collections.abc import Iterator
from typing import Any, final

import numpy as np

from rollout._data.replay.columns import Column, Incoming
from rollout._data.transitions import Rollout

@final
class Ring:
    @property
    def reward_shape(self) -> tuple[int, ...]: ...
    def __init__(self, capacity: int, reward_shape: tuple[int, ...]) -> None: ...
    def __len__(self) -> int: ...
    def state(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> None: ...
    def add(self, data: Rollout, leaves: list[Incoming]) -> None: ...
    def sample(
        self,
        count: int,
        draws: Draws,
        n_step: int,
        gamma: float,
        columns: list[Column],
    ) -> tuple[np.ndarray, np.ndarray, Iterator[Any], Iterator[Any]]: ...

@final
class Draws:
    state: int
    def __init__(self, state: int) -> None: ...

def successor_places(place: np.ndarray, tail: np.ndarray) -> np.ndarray: ...
