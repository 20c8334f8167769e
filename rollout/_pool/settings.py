"""A pool's settings, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from rollout._pool.arguments import one_of
from rollout._protocol.seeds import Seeds

StartMethod = Literal["auto", "fork", "spawn"]

MAX_ENVS = 1 << 20
MAX_WORKERS = 4096
CLOSE_TIMEOUT = 60


class DefaultWorkers(int):
    """As `num_workers`, a default: envs that need a process of their own still get one."""


@dataclass(frozen=True)
class Settings:
    seeds: Seeds
    start_method: StartMethod
    setup: Callable[[], object] | None
    probe: Callable[[Any], Any] | None
    roles: Callable[[int, Any], str] | None
    autoreset: bool
    global_state: bool
    inline: bool
    max_restarts: int | None  # None when failures are raised
    step_timeout: float | None
    close_timeout: float
    launch_delay: float
    max_worker_memory: int | None

    def __post_init__(self) -> None:
        one_of("start_method", self.start_method, get_args(StartMethod))
        for name, hook in (("setup", self.setup), ("roles", self.roles), ("probe", self.probe)):
            if hook is not None and not callable(hook):
                raise TypeError(f"expected {name} to be a function, found {hook!r}")
        if self.inline and (self.step_timeout is not None or self.max_worker_memory is not None):
            raise ValueError("step_timeout and max_worker_memory need num_workers of 1 or more")
        if self.step_timeout == 0:
            raise ValueError("expected step_timeout to be more than 0 seconds, found 0")

    @property
    def has_roles(self) -> bool:
        return self.roles is not None
