"""Tells the user's own modules from installed libraries."""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

_STDLIB = sysconfig.get_path("stdlib")
_IS_LIVE: dict[str, Callable[[Any], object]] = {
    "threading.Thread": lambda thread: thread.is_alive(),
    "concurrent.futures.thread.ThreadPoolExecutor": lambda executor: executor._threads,
    "asyncio.base_events.BaseEventLoop": lambda loop: loop.is_running(),
    "subprocess.Popen": lambda child: child.returncode is None,
    "socket.socket": lambda connection: connection.fileno() >= 0,
    "sqlite3.Connection": lambda _: True,
}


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
    return [
        value._bit_generator
        for _, value in _values(users_modules())
        if type(value) in (np.random.Generator, np.random.RandomState)
        and isinstance(entropy := getattr(value._bit_generator.seed_seq, "entropy", 0), int)
        and entropy >= 2**96  # the system gives 128 bits
    ]


def live_resource() -> str | None:
    """The name of a thread, connection or child that an import has made, and would make again."""
    for name, value in _values([m for m in users_modules() if m.__name__ != "__main__"]):
        for kind in type(value).__mro__:
            if (is_live := _IS_LIVE.get(f"{kind.__module__}.{kind.__name__}")) and is_live(value):
                return name
    return None


def _values(modules: list[ModuleType]) -> Iterator[tuple[str, Any]]:
    for module in modules:
        for _, space in namespaces(module):
            yield from ((f"{module.__name__}.{k}", v) for k, v in list(vars(space).items()))
