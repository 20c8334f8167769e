from typing import final

@final
class Pace:
    fixed: int
    groups: int
    workers: int
    cpus: int
    ordered: bool
    @property
    def batches(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def waiting_ns(self) -> int: ...
    @property
    def caller_ns(self) -> int: ...
    def minimum(self) -> int: ...
