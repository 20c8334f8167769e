"""Carries the values of modules and classes to workers that import them afresh.

Nothing records what a script has changed. So every plain value of the user's modules, and of those
that define envs, is sent, and a worker sets those that differ when it imports the module.
"""

import argparse
import collections
import dataclasses
import datetime
import dis
import enum
import io
import numbers
import pickle
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rollout._codec.pickling import Pickler
from rollout._inheritance.import_hooks import after_import
from rollout._inheritance.user_modules import is_users, namespaces, users_modules

MOST_BYTES = 64 << 20  # of one value; a larger one is data that the worker's import loads itself
_TOO_LARGE = b"too large"
_ENV_BASES = {
    "gymnasium": ("Env",),
    "gymnasium.vector": ("VectorEnv",),
    "gym": ("Env",),
    "pettingzoo": ("ParallelEnv", "AECEnv"),
    "mushroom_rl.core": ("Environment",),
    "entity_gym.env": ("Environment",),
    "rlgym.api": ("TransitionEngine", "ObsBuilder", "ActionParser", "RewardFunction"),
}
_PLAIN = (
    *(dict, list, tuple, set, frozenset, range, slice, collections.deque, numbers.Number),
    *(np.generic, np.dtype, enum.Enum, PurePath, argparse.Namespace, SimpleNamespace),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
)

Values = dict[tuple[str, str], bytes]  # by class, or "" for the module, and name
_pending: list[tuple[ModuleType, Any, str, bytes]] = []


def export() -> dict[str, Values]:
    modules = {module.__name__: module for module in (*users_modules(), *_env_modules())}
    modules.pop("__main__", None)  # its functions and classes take their globals with them
    return {name: _values_of(module) for name, module in modules.items()}


def install(exported: dict[str, Values]) -> None:
    for name, values in exported.items():
        after_import(name, partial(_set_values, values))


def _env_modules() -> Iterator[ModuleType]:
    kinds = [
        vars(sys.modules[module]).get(name)
        for module, names in _ENV_BASES.items()
        if module in sys.modules
        for name in names
    ]
    for kind in filter(None, kinds):  # the list grows as we go
        kinds += type.__subclasses__(kind)
        if kind.__module__ in sys.modules:
            yield sys.modules[kind.__module__]


def _values_of(module: ModuleType) -> Values:
    values: Values = {}
    spaces = [(owner, dict(vars(space))) for owner, space in namespaces(module)]
    functions = [getattr(v, "__func__", v) for _, s in spaces for v in s.values() if _is_code(v)]
    for owner, space in spaces:
        for name, value in space.items():
            if _is_scripts(value):
                values |= _patch(module, owner, name, value)
            elif name.startswith("__") or (value is True and _marks_set_up(name, functions)):
                continue
            elif _may_be_set(module, name, value) and (pickled := _pickled(value)):
                values[owner, name] = pickled
    return values


def _is_code(value: Any) -> bool:
    return type(value) in (FunctionType, classmethod, staticmethod)


def _is_scripts(value: Any) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__") == "__main__"


def _may_be_set(module: ModuleType, name: str, value: Any) -> bool:
    """Whether it is data, or one of the user's functions in another place than its own."""
    if type(value) is FunctionType:
        moved = (value.__module__, value.__name__) != (module.__name__, name)
        return moved and is_users(sys.modules.get(value.__module__))
    return not callable(value)


def _patch(module: ModuleType, owner: str, name: str, function: FunctionType) -> Values:
    """A function of the script's in another's place."""
    # A copy, since `wraps` can make it pass for the original, which would travel by name.
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    if (pickled := _pickled(copy, Pickler)) not in (None, _TOO_LARGE):
        return {(owner, name): pickled}
    where = ".".join(filter(None, (module.__name__, owner, name)))
    message = f"the script's patch of {where} cannot be pickled for the workers; make it in setup="
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return {}


def _marks_set_up(name: str, functions: list[Any]) -> bool:
    """Whether a function tests this flag and sets it. The set-up that it guards is not carried."""
    for function in functions:
        if type(function) is FunctionType and name in function.__code__.co_names:
            steps = dis.get_instructions(function)
            uses = {step.opname[:4] for step in steps if step.argval == name}
            constants = [c if type(c) is tuple else (c,) for c in function.__code__.co_consts]
            if uses >= {"LOAD", "STOR"} and any(each is True for each in chain(*constants)):
                return True
    return False


class _PlainPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType and not _is_scripts(obj):
            plain = "<" not in obj.__qualname__  # a copy would not share its module's globals
        else:
            spaces = getattr(sys.modules.get("gymnasium"), "Space", ())
            plain = (
                kind in (np.ndarray, FunctionType, type(len))
                or issubclass(kind, (type, _PLAIN, spaces))
                or dataclasses.is_dataclass(kind)
            )
        if not plain:
            raise pickle.PicklingError
        if _is_scripts(obj):  # with all that it needs
            return pickle.loads, (_pickled(obj, Pickler),)
        return super().reducer_override(obj)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise MemoryError
        return super().write(data)


def _pickled(value: Any, kind: type[Pickler] = _PlainPickler) -> Any:
    """None for what is not plain."""
    file = _BoundedFile()
    try:
        kind(file, 5).dump(value)
    except MemoryError:
        return _TOO_LARGE
    except Exception:
        return None
    return file.getvalue()


def _set_values(values: Values, module: ModuleType) -> None:
    for (owner, name), pickled in values.items():
        space = getattr(module, owner, None) if owner else module
        if space is None or issubclass(type(space), enum.EnumMeta):
            continue
        old = vars(space).get(name, _set_values)
        if _pickled(old) == pickled:
            continue
        if pickled == _TOO_LARGE:
            raise ValueError(
                f"the script has set {module.__name__}.{owner and owner + '.'}{name} to more than "
                f"{MOST_BYTES >> 20} MB, which is not sent to workers; set it in setup="
            )
        _pending.append((module, space, name, pickled))
    # A value may name a class of a module that is still being imported, and imported this one.
    tried, _pending[:] = _pending.copy(), []
    for home, space, name, pickled in tried:
        try:
            new = _Unpickler(pickled, home).load()
        except (AttributeError, ImportError):
            _pending.append((home, space, name, pickled))
        else:
            if not _change_in_place(vars(space).get(name), new):
                setattr(space, name, new)


class _Unpickler(pickle.Unpickler):
    """Leaves the order of a library's imports to that library."""

    def __init__(self, pickled: bytes, home: ModuleType) -> None:
        super().__init__(io.BytesIO(pickled))
        self._library = None if is_users(home) else home.__name__.partition(".")[0]

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == self._library and module not in sys.modules:
            raise ImportError(module)
        return super().find_class(module, name)


def _change_in_place(old: Any, new: Any) -> bool:
    """Default arguments and other names may hold the same object."""
    if type(old) is not type(new):
        return False
    if isinstance(old, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(old):
        old, new = getattr(old, "__dict__", None), getattr(new, "__dict__", None)
    if type(old) is list:
        old[:] = new
    elif type(old) in (dict, set):
        old.clear()
        old.update(new)
    return type(old) in (list, dict, set)
