"""A pool's settings, checked once."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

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


def count(name: str, value: Any, least: int = 1, most: float = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"expected {name} to be an integer, found {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"expected {name} to be {bound}, found {value}")
    return int(value)


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"expected {name} to be a number of seconds, found {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"expected {name} to be 0 or more seconds, found {value}")
    return float(value)
