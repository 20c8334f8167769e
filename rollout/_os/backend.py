"""The back end that the compiled modules were built for. Both have the same functions."""

from typing import TYPE_CHECKING

from rollout._os.system import PORTABLE

if TYPE_CHECKING or not PORTABLE:
    from rollout._os.linux import descendants, files, machine, processes
else:
    from rollout._os.portable import descendants, files, machine, processes

__all__ = ["PORTABLE", "descendants", "files", "machine", "processes"]
