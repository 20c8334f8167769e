from collections.abc import Callable
from typing import final

from rollout._shm import Channel, Doorbell
from rollout._worker.slots import Slot

@final
class Stepper:
    def __new__(
        cls, channel: Channel, doorbell: Doorbell, on_failure: Callable[[int, BaseException], None]
    ) -> Stepper: ...
    @property
    def slots(self) -> list[Slot]: ...
    def add(self, slot: Slot) -> None: ...
    def serve(self, forever: bool) -> bytes | None: ...
