from typing import Any, final

from rollout._shm import Ring

@final
class Draft: ...

@final
class Record: ...

def write_message(ring: Ring, message: Any) -> None: ...
def read_message(ring: Ring) -> Any: ...

__pyx_capi__: dict[str, object]
