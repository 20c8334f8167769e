from typing import Any, final

import numpy as np

from rollout._data.replay.columns import Arrays, Incoming

@final
class Frames(Arrays):
    def __init__(self, name: str, empty: np.ndarray, capacity: int, depth: int) -> None: ...
    def accept(
        self, rows: int, values: Any, inner: Any, tails: Any, places: np.ndarray
    ) -> Incoming: ...
    def state(self, size: int) -> dict[str, Any]: ...
    def restore(self, size: int, state: dict[str, Any]) -> None: ...
