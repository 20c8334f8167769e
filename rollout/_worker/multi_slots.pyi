from typing import final

from rollout._worker.slots import Slot

@final
class AgentsSlot(Slot): ...

@final
class HostSlot(Slot): ...
