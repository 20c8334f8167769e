from typing import Any, final

import numpy as np
from typing_extensions import disjoint_base

@final
class Incoming: ...

@disjoint_base
class Column:
    @property
    def name(self) -> str: ...
    @property
    def empty(self) -> Any: ...
    def __init__(self, name: str, empty: Any, capacity: int) -> None: ...

@disjoint_base
class Arrays(Column): ...

@final
class Values(Arrays):
    def accept(self, rows: int, values: Any) -> Incoming: ...
    def state(self, size: int) -> dict[str, Any]: ...
    def restore(self, size: int, state: dict[str, Any]) -> None: ...

@final
class Blobs(Column):
    def __init__(self, name: str, empty: Any, capacity: int, has_successors: bool) -> None: ...
    def accept(
        self,
        rows: int,
        values: Any,
        inner: Any = None,
        tails: Any = None,
        places: np.ndarray | None = None,
    ) -> Incoming: ...
    def state(self, size: int) -> dict[str, Any]: ...
    def restore(self, size: int, state: dict[str, Any]) -> None: ...

__pyx_capi__: dict[str, object]
