"""A pool's settings, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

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
    inline: bool
    max_restarts: int | None  # None when failures are raised
    step_timeout: float | None
    close_timeout: float
    launch_delay: float
    max_worker_memory: int | None

    @property
    def has_roles(self) -> bool:
        return self.roles is not None
