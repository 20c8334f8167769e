from collections.abc import Callable, Mapping
from typing import Any, TypeVar, final

from rollout._collect.act import Policy
from rollout._collect.kept_states import StateKeeper
from rollout._collect.policy_runner import PolicyRunner
from rollout._collect.recorder import OpenMoves
from rollout._collect.thread_pools import ThreadLimit
from rollout._data.batch import Batch
from rollout._os.interrupts import Deferral
from rollout._pool.core import Core

_T = TypeVar("_T")
NO_HORIZON: int

@final
class Loop:
    policies: Mapping[Any, Policy]
    heed: Callable[[], object]
    finished: Any
    open_moves: dict[int, OpenMoves]
    def __new__(
        cls,
        core: Core,
        threads: ThreadLimit,
        info_keys: dict[str, Any],
        record: list[str] | None,
        keeper: StateKeeper | None,
    ) -> Loop: ...
    def run(self, work: Callable[..., _T], *arguments: Any) -> _T: ...
    def collect(self, deferral: Deferral, horizon: int, rows: int | None) -> None: ...
    def drain(self, deferral: Deferral) -> None: ...
    def receive(self, deferral: Deferral) -> list[Batch]: ...
    def act(self, deferral: Deferral, batches: list[Batch]) -> bool: ...
    def finish(self) -> None: ...
    def current_runners(self) -> list[PolicyRunner]: ...
    def records(self, role: Any) -> bool: ...
    def need_no_rows(self) -> None: ...
    def need_envs(self) -> None: ...
