from typing import Any

import numpy as np

def alike_columns(blobs: list[bytes]) -> dict[Any, np.ndarray] | None: ...
