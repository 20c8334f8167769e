from collections.abc import Sequence
from typing import Any

from rollout.drivers.entity_rows import Schema

class Scene:
    offers: dict[str, tuple[Sequence[Any], Sequence[Any]]]
    def __init__(self, schema: Schema) -> None: ...
    def read(self, observation: Any) -> dict[str, Any]: ...
