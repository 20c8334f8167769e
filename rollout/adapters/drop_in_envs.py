"""In a worker: gives a drop-in's env the process, and the turns, that its original would."""

import fcntl
from collections.abc import Callable
from typing import Any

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

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            fcntl.lockf(file, fcntl.LOCK_EX, 1, turn)
            try:
                return method(*arguments)
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, turn)

        return call

    driver.step, driver.reset = locked(driver.step), locked(driver.reset)
    return driver
