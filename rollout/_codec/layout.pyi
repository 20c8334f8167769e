from collections.abc import Callable, Sequence
from typing import Any, final

from typing_extensions import disjoint_base

@disjoint_base
class Column:
    def finish(self) -> Any: ...

@disjoint_base
class Layout:
    def __reduce__(self) -> tuple[type[Layout], tuple[Any, ...]]: ...
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    @property
    def least_bytes(self) -> int: ...
    def conform(self, batch: Any, rows: int) -> Any: ...
    def column(self, expected_rows: int) -> Column: ...
    def stack(self, values: Sequence[Any]) -> Any: ...
    def unstack(self, batch: Any, rows: int) -> list[Any]: ...

@final
class Loose(Layout):
    def __init__(self, dtype: Any, shape: Any) -> None: ...
    def gather(self, rows: list[Any]) -> Any: ...

@final
class Checked(Layout):
    def __init__(self, check: Callable[[Any], Any]) -> None: ...

@disjoint_base
class Tensor(Layout):
    def __init__(
        self,
        dtype: Any,
        shape: Any,
        lenient: bool = False,
        scalar: bool = False,
        low: Any = None,
        high: Any = None,
    ) -> None: ...
