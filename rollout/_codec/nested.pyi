from collections.abc import Mapping
from typing import Any, final

from typing_extensions import disjoint_base

from rollout._codec.layout import Layout

@disjoint_base
class Fields(Layout):
    def __init__(
        self, parts: Mapping[Any, Layout] | tuple[Layout, ...], lenient: bool = False
    ) -> None: ...

@final
class Graph(Fields):
    def __init__(self, parts: dict[str, Sequence], instance: type) -> None: ...

@final
class Sequence(Layout):
    def __init__(self, item: Layout, stacked: bool) -> None: ...
