from typing import Any

__pyx_capi__: dict[str, Any]

def keep_spares(wanted: bool) -> None: ...
