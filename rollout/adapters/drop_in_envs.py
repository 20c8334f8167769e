"""In a worker: gives a drop-in's env the process, and the turns, that its original would."""

from collections.abc import Callable
from typing import Any

from rollout._os.files import under_lock
from rollout.drivers import Driver


def isolated(build: Callable[[], Driver]) -> Driver:
    """It gets a process of its own, unless it is known to keep to itself."""
    driver = build()
    driver.shares_unchecked = False
    return driver


def taking_turns(build: Callable[[], Driver], path: str, turn: int) -> Driver:
    """It steps and resets only while it holds the lock on byte `turn` of this file."""
    driver: Any = build()
    file = open(path, "r+b", buffering=0)  # noqa: SIM115
    driver.step = under_lock(driver.step, file, turn)
    driver.reset = under_lock(driver.reset, file, turn)
    return driver
