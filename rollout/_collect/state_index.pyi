from typing import final

import numpy as np

from rollout._data.rows import Rows

@final
class StateIndex:
    def __len__(self) -> int: ...
    def find(self, rows: Rows, ahead: int) -> np.ndarray: ...
    def claim(self, rows: Rows, ahead: int) -> np.ndarray: ...
