"""A pool's settings, checked once."""

from dataclasses import dataclass

from rollout.messages import Packed
from rollout.seeds import Seeds

MAX_ENVS = 1 << 20
MAX_WORKERS = 4096


@dataclass(frozen=True)
class Settings:
    seeds: Seeds
    hooks: Packed
    has_roles: bool
    autoreset: bool
    inline: bool
    max_restarts: int | None  # None when failures are raised
    step_timeout: float | None
    launch_delay: float
    max_worker_memory: int | None
