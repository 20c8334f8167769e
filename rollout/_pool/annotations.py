"""Tells type checkers what `Pool` and `Collector` return: one value, or with roles a dict."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from rollout._pool.settings import StartMethod

if TYPE_CHECKING:  # `typing` has defaults only from Python 3.13
    from typing_extensions import TypeVar

    # So a bare `Pool` or `Collector` accepts one with roles and one without.
    BatchT = TypeVar("BatchT", default=Any)
    RolloutT = TypeVar("RolloutT", default=Any)
    EpisodesT = TypeVar("EpisodesT", default=Any)
else:
    from typing import TypeVar

    BatchT, RolloutT, EpisodesT = map(TypeVar, ("BatchT", "RolloutT", "EpisodesT"))

RoleOf = Callable[[int, Any], str]


class PoolOptions(TypedDict, total=False):
    """The keywords that overloads of `Pool` and `rollout.ray.Collector` have in common."""

    num_workers: int | None
    start_method: StartMethod
    setup: Callable[[], object] | None
    min_process_steps: int | None
    ordered: bool
    autoreset: bool
    global_state: bool
    probe: Callable[[Any], Any] | None
    on_failure: Literal["raise", "restart"]
    max_restarts: int
    step_timeout: float | None
    close_timeout: float | None
    launch_delay: float | None
    max_worker_memory: int | None
