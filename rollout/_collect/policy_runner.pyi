from typing import final

from rollout._codec.layout import Layout
from rollout._collect.kept_states import StateKeeper
from rollout._collect.recurrent import States
from rollout._data.rows import RowFormat

@final
class PolicyRunner:
    def __new__(
        cls, role: str | None, format: RowFormat, action_layout: Layout, keeper: StateKeeper | None
    ) -> PolicyRunner: ...
    @property
    def role(self) -> str | None: ...
    @property
    def states(self) -> States: ...
