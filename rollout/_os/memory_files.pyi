from typing import final

@final
class MemoryFile: ...

@final
class GuardedFile:
    def __new__(cls, address: dict[str, int]) -> GuardedFile: ...

def descriptors_are_scarce() -> bool: ...

__pyx_capi__: dict[str, object]
