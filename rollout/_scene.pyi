from collections.abc import Sequence
from typing import Any, final

from rollout.drivers.entity_rows import Schema

@final
class Scene:
    offers: dict[str, tuple[Sequence[Any], Sequence[Any]]]
    def __new__(cls, schema: Schema) -> Scene: ...
    def read(self, observation: Any) -> dict[str, Any]: ...
