"""Finds what this process has started that would hang or fail in a fork of it."""

import sys
from collections.abc import Callable
from typing import Any

from rollout._os.backend import processes

# By a module, if that has been imported: whether it has been put to use.
_IN_USE: dict[str, Callable[[Any], object]] = {
    "torch.cuda": lambda module: module.is_initialized(),
    "torch.xpu": lambda module: module.is_initialized(),
    "jax._src.xla_bridge": lambda module: module._backends,
    "tensorflow.python.eager.context": lambda module: module.context_safe()._initialized,
    "mpi4py.MPI": lambda module: module.Is_initialized(),
    "ray": lambda module: module.is_initialized(),
    "numba.np.ufunc.parallel": lambda module: module._is_initialized,
    "pygame.display": lambda module: module.get_surface(),
    # An env in a fork would go on in the caller's world.
    "pybullet": lambda module: module.isConnected(),
    "libsumo": lambda module: module.isLoaded(),
}


def hazard() -> str | None:
    """The name of one such thing, if there is any."""
    for name, in_use in _IN_USE.items():
        try:
            if name in sys.modules and in_use(sys.modules[name]):
                return name
        except AttributeError:  # not yet, or not in this version
            continue
    return processes.fork_hazard()
