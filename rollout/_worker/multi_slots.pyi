from typing import final

from typing_extensions import disjoint_base

from rollout._worker.slots import Slot

@disjoint_base
class NamedSlot(Slot): ...

@final
class AgentsSlot(NamedSlot): ...

@final
class TurnsSlot(NamedSlot): ...

@final
class HostSlot(Slot): ...
