from typing import Any, final

import numpy as np

from rollout._codec.frames import Frames

@final
class Block: ...

@final
class Hold: ...

@final
class Blocks:
    def __new__(cls, frames: Frames) -> Blocks: ...

def view_of(array: Any) -> np.ndarray | None: ...
def unmap_block(array: Any) -> None: ...
