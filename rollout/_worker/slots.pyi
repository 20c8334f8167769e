from collections.abc import Callable
from enum import IntEnum
from typing import Any, final

from typing_extensions import disjoint_base

from rollout._codec.layout import Layout
from rollout.drivers import Driver

class Phase(IntEnum):
    IDLE = 0
    BUILD = 1
    RESET = 2
    STEP = 3
    CALL = 4
    CLOSE = 5

@final
class Role:
    def __new__(
        cls,
        number: int,
        observations: Layout,
        actions: Layout,
        on_reward_size: Callable[[int, int], None],
    ) -> Role: ...

@final
class Life:
    def saved(self) -> tuple[Any, ...]: ...

@disjoint_base
class Slot:
    global_state: Layout | None
    seed: int | None
    started: bool
    next_life: int
    loaded: Any
    def saved(self) -> dict[str, Any]: ...
    def go_on(self, saved: dict[str, Any], rows: dict[int, Any]) -> None: ...
    def revive(self, place: int, fields: tuple[Any, ...], role_name: str | None) -> Life: ...
    def __init__(
        self,
        driver: Driver,
        index: int,
        seed: int | None,
        first_life: int,
        autoreset: bool,
        probe: Callable[[Any], Any] | None,
        role_of: Callable[[Slot, int, Any], Role],
    ) -> None: ...
    @property
    def driver(self) -> Driver: ...
    @property
    def index(self) -> int: ...

@final
class SingleSlot(Slot): ...

__pyx_capi__: dict[str, object]
