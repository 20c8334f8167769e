from typing import final

from rollout._codec.layout import Column, Layout

@final
class Frames: ...

@final
class Frame(Layout):
    def column(self, expected_rows: int) -> Column: ...

__pyx_capi__: dict[str, object]
