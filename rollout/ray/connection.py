"""This process's one connection to Ray, which its collectors share."""

import atexit
import logging
import os

import ray

from rollout._os.interrupts import keeping_sigterm_handler
from rollout.errors import UsageError

_LOCAL = "local"  # Ray's name for a new one, whatever cluster is running


class Connection:
    """Uses the Ray that the caller has initialised. Else it connects, or starts a local one."""

    _holders = 0  # of a connection that we made, and so must end
    _address: str | None = None

    def __init__(self, address: str | None) -> None:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or _LOCAL
            _init(address)
            Connection._holders, Connection._address = 0, address
        elif address is not None and not (Connection._holders and address == Connection._address):
            raise UsageError(f"Ray is already initialised, so it cannot connect to {address!r}")
        elif not Connection._holders:
            self._ours = self._held = self.is_local = False
            return
        Connection._holders += 1
        self._ours = self._held = True
        self.is_local = Connection._address == _LOCAL

    def close(self) -> None:
        if self._held:
            self._held = False
            Connection._holders -= 1
            if not Connection._holders:
                ray.shutdown()

    def abandon(self) -> None:
        """Let the process exit without waiting for a Ray that does not answer."""
        if self._ours:
            atexit.unregister(ray.shutdown)


def _init(address: str) -> None:
    # Ray installs a handler that exits, which would cost the caller its chance to flush.
    with keeping_sigterm_handler():
        if address == _LOCAL:  # it reports no usage
            ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
        else:
            ray.init(address, logging_level=logging.WARNING)
