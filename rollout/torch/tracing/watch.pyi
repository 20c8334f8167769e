from collections.abc import Callable, Container
from typing import Any, TypeVar, final

_T = TypeVar("_T")

@final
class Watch:
    def table(self, table: dict[Any, Any], keys: Container[Any]) -> dict[Any, Any]: ...
    def probe(self, function: Callable[[], _T]) -> _T: ...
    def holds(self) -> bool: ...
