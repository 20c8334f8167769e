"""Tells the user's own modules from installed libraries."""

import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

_STDLIB = sysconfig.get_path("stdlib")


def is_users(module: Any) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
    name, file = str(names.get("__name__")), str(names.get("__file__"))
    installed = file.startswith(_STDLIB) or "/site-packages/" in file or "/dist-packages/" in file
    ours = name.partition(".")[0] == "rollout"
    return name == "__main__" or (file.endswith(".py") and not installed and not ours)


def users_modules() -> list[ModuleType]:
    return list(filter(is_users, list(sys.modules.values())))


def namespaces(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """The module, whose name here is "", and the classes that it defines."""
    yield "", module
    for name, value in list(vars(module).items()):
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            yield name, value


def unseeded_generators() -> list[Any]:
    """The bit generators behind a `default_rng()` that one of their modules or classes holds."""
    spaces = [space for module in users_modules() for _, space in namespaces(module)]
    return [
        value._bit_generator
        for space in spaces
        for value in list(vars(space).values())
        if type(value) in (np.random.Generator, np.random.RandomState)
        and isinstance(entropy := getattr(value._bit_generator.seed_seq, "entropy", 0), int)
        and entropy >= 2**96  # the system gives 128 bits
    ]
