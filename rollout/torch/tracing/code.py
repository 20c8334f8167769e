"""Notes which Python code a module's calls run, and so which names they can read."""

import dis
import random
import sys
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from rollout.torch.errors import CompileError

MODULE_TABLES = frozenset({"_parameters", "_buffers", "_modules"})

_LIBRARIES = {"numpy", "rollout", "sympy", "tensordict", "torch", "torchrl"}
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
# They do nothing in inference, or change only along with `_forward_hooks`.
_IDLE = frozenset(
    {"_backward_hooks", "_backward_pre_hooks"}
    | {"_forward_hooks_with_kwargs", "_forward_hooks_always_called"}
)
_SEEDED_ANEW = {
    each.__code__
    for each in (random.Random.seed, random.SystemRandom.getrandbits, random.SystemRandom.random)
}


def is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


class Code:
    """The code that has run in a module's calls so far."""

    def __init__(self, ignored: Collection[str]) -> None:
        self.seen: set[CodeType] = set()
        self.names = set(MODULE_TABLES)
        self.users_names: set[str] = set()
        self._ignored = _IDLE.union(ignored)

    def listener(self) -> Callable[..., Any]:
        """For `sys.settrace`. It skips imports, which happen only once."""
        importing = False

        def on_call(frame: FrameType, *_: Any) -> Any:
            nonlocal importing
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            if importing or code in self.seen or module.startswith(__package__):
                return None
            if code.co_name == "_find_and_load":
                importing = True
                return during_import
            if code in _SEEDED_ANEW:
                raise CompileError("a generator that is made in the call; use torch.rand")
            return self._add(code, module)

        def during_import(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal importing
            importing = event != "return"
            return during_import

        return on_call

    def _add(self, code: CodeType, module: Any) -> None:
        self.seen.add(code)
        names = {*code.co_names, *_texts(code.co_consts)}
        self.names |= names
        if not is_library(module):
            self.users_names |= names

    def reads(self, name: Any) -> bool:
        if name in self._ignored:
            return False
        return name in self.names or not _BY_ANY_NAME.isdisjoint(self.users_names)


def _texts(constants: Iterable[Any]) -> Iterable[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _texts(each)


@lru_cache(1024)
def named(code: CodeType, opname: str) -> list[str]:
    """Fewer than `co_names`: a script's global `obs` or `step` changes all the time."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == opname]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names += named(inner, opname)
    return list(dict.fromkeys(names))
