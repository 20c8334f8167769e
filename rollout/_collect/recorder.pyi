from typing import Any, NamedTuple, final

from rollout._codec.layout import Layout
from rollout._collect.recurrent import States
from rollout._data.rows import RowFormat
from rollout._tree import Tree

class OpenMoves(NamedTuple):
    numbers: dict[tuple[int, int], int]
    actions: Tree
    extras: Tree

@final
class Recorder:
    def __new__(
        cls,
        format: RowFormat,
        action_layout: Layout,
        states: States,
        info_keys: dict[str, Any],
        lives: int,
        expected_steps: int,
    ) -> Recorder: ...
