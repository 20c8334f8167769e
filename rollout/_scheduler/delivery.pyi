from typing import final

from rollout._data.rows import Rows

@final
class Delivery:
    @property
    def acting(self) -> list[Rows]: ...
    @property
    def outcomes(self) -> list[Rows]: ...
    @property
    def has_cuts(self) -> bool: ...
    @property
    def blank(self) -> bool: ...
    def cut(self, role: int) -> Rows: ...

__pyx_capi__: dict[str, object]
