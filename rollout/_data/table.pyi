from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

from typing_extensions import disjoint_base

_T = TypeVar("_T")

@final
class lazy(Generic[_T]):
    def __init__(self, build: Callable[[Any], _T] | str) -> None: ...
    def __set_name__(self, owner: type, name: str) -> None: ...
    def __get__(self, instance: Any, owner: type | None = None, /) -> _T: ...

def lazy_columns(owner: type, *names: str) -> None: ...

@disjoint_base
class OverRows:
    _rows: Any
    def __init__(self, rows: Any) -> None: ...
    def __len__(self) -> int: ...
