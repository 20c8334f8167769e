from typing import final

from typing_extensions import disjoint_base

from rollout._codec.frames import Frames

@final
class Targets: ...

@disjoint_base
class Planner: ...

@final
class Placement:
    def __new__(cls, frames: Frames) -> Placement: ...
    def close(self) -> None: ...

__pyx_capi__: dict[str, object]
