"""Drivers turn each env protocol into rows, with a module for each protocol.

They run in workers, and import a library only once a factory has built one of its envs.
"""

from importlib import import_module
from typing import Any

from rollout.drivers.base import AgentsDriver, Driver, HostDriver, TurnsDriver

__all__ = ["AgentsDriver", "Driver", "HostDriver", "TurnsDriver", "driver_for"]

# Each has `recognise(env)`, which returns a driver or None, and imports no library to find out.
# The most particular protocols come first.
_PROTOCOLS = (
    *("unsupported", "entity_gym", "mushroom", "rllib", "openspiel", "aec", "pettingzoo"),
    *("rlgym", "dm_env", "vector", "lists", "gymnasium"),
)


def driver_for(env: Any) -> Driver:
    """Recognise the protocol of what a factory returned."""
    if isinstance(env, Driver):
        return env
    for protocol in _PROTOCOLS:
        if driver := import_module(f"{__name__}.{protocol}").recognise(env):
            return driver
    raise TypeError(f"expected the factory to return an env or a Driver, found {type(env)}")
