"""What the caller's script has set up, as far as a clean interpreter can be given it."""

import multiprocessing
import sys
import warnings
from typing import Any

import numpy as np

from rollout._codec import codecs
from rollout._codec.pickling import Packed
from rollout._inheritance import gin_bindings, module_values, registry


class ScriptState:
    """Unpickling this imports nothing of the user's, so `apply` comes before all that does."""

    def __init__(self) -> None:
        self._argv = list(sys.argv)
        self._auth_key = bytes(multiprocessing.current_process().authkey)
        self._recursion_limit = sys.getrecursionlimit()
        self._numpy_errors: Any = {k: v for k, v in np.geterr().items() if v not in ("call", "log")}
        self._warnings = [each for each in warnings.filters if each[2].__module__ == "builtins"]
        self._values = module_values.export()
        self._registry = registry.export()
        self._gin = gin_bindings.export()
        self._codecs = Packed(codecs.registered)

    def apply(self) -> None:
        sys.argv[:] = self._argv
        multiprocessing.current_process().authkey = self._auth_key
        sys.setrecursionlimit(self._recursion_limit)
        np.seterr(**self._numpy_errors)
        warnings.resetwarnings()
        warnings.filters.extend(self._warnings)  # type: ignore[attr-defined]
        registry.install(self._registry)
        gin_bindings.install(self._gin)
        module_values.install(self._values)
        codecs.registered.update(self._codecs.unpack())
