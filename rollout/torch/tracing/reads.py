"""Finds the Python state that a call could read: all that its code can reach by the names in it."""

import ctypes
import datetime
import gc
import logging
import random
import sys
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout._data.normalizer import Calls
from rollout.onnx.trees import Path
from rollout.torch.tracing.code import MODULE_TABLES, Code, is_library, named
from rollout.torch.tracing.watch import Watch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, range, Enum)
_NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
_PLAIN_TORCH = (torch.dtype, torch.device, torch.Size)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_HOOKS = "_global_forward_hooks", "_global_forward_pre_hooks"


class Reads:
    """A snapshot. Calls with equal `facts` compute the same function of their inputs and `tensors`.

    Attributes:
        numbers: Where each number lies that a tensor could stand in for: a dict and a key.
        generators: Python's and NumPy's, whose draws a graph cannot repeat.
    """

    def __init__(self, module: nn.Module, code: Code) -> None:
        self.facts: dict[Path, Any] = {}
        self.tensors: dict[Path, Tensor] = {}
        self.numbers: dict[Path, tuple[dict[Any, Any], Any]] = {}
        self.generators: dict[Path, Any] = {}
        self.has_clock = False
        self.watch = Watch()
        self._code = code
        self._seen: dict[int, tuple[Path, Any]] = {}
        self._kept: list[Any] = []  # so that the ids in the watch stay theirs
        self._waiting: deque[tuple[Path, Any]] = deque([(("module",), module)])
        self._table((), vars(nn.modules.module), _HOOKS)
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, path: Path, value: Any) -> None:
        kind = type(value)  # `isinstance` would wake up lazy proxies
        if issubclass(kind, _PLAIN + _PLAIN_TORCH):
            self.facts[path] = kind, repr(value) if issubclass(kind, float) else value
        elif id(value) in self._seen:
            if self._seen[id(value)][0] != path:
                self.facts[path] = "same as", self._seen[id(value)][0]
        else:
            self._seen[id(value)] = path, value
            self.facts[path] = kind, self._contents(path, value, kind)

    def _contents(self, path: Path, value: Any, kind: type) -> Any:
        """Queue its parts, and return what else tells it from others of its class."""
        if kind is dict or kind is OrderedDict:  # most are, and the tests below are slow
            return self._dict(path, value)
        if issubclass(kind, Tensor):
            return self._tensor(path, value)
        if issubclass(kind, np.ndarray | ctypes._SimpleCData | ctypes.Array | bytearray):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return self._items(path, array.reshape(-1))
            return array.dtype, array.shape, self.watch.probe(array.tobytes)
        if issubclass(kind, _GENERATORS):
            self.generators[path] = value
        elif issubclass(kind, ModuleType):
            self._python_module(value)
            return value.__name__
        elif issubclass(kind, type):
            return self._class(path, value)
        elif kind is FunctionType:
            return self._function(path, value)
        elif kind is MethodType or kind is BuiltinMethodType:
            self._attributes(path, value, ("__self__", "__func__"))
            return value.__name__
        elif issubclass(kind, property | staticmethod | classmethod | partial):
            self._attributes(path, value, ("fget", "__func__", "func", "args", "keywords"))
        elif kind is weakref.ref:
            self._waiting.append(((*path, "[]"), value()))
        elif kind in weakref.ProxyTypes:
            self._waiting.append(((*path, "[]"), value.__repr__.__self__))
        elif kind is MappingProxyType:
            self._waiting.append(((*path, "[]"), gc.get_referents(value)[0]))
        elif issubclass(kind, set | frozenset):
            return self.watch.probe(partial(frozenset, value))
        elif not issubclass(kind, logging.Logger | Calls):  # no result depends on these
            return self._object(path, value, kind)
        return None

    def _tensor(self, path: Path, tensor: Tensor) -> Any:
        self.tensors[path] = tensor
        if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
            return None
        self.watch.probe(tensor.data_ptr)  # assigning to `.data` changes nothing else
        strides = self.watch.probe(tensor.stride) if tensor.ndim > 1 else tensor.stride()
        return tensor.dtype, tensor.device, self.watch.probe(tensor.size), strides

    def _object(self, path: Path, value: Any, kind: type) -> Any:
        own = None
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
        if isinstance(own, dict) and own is not value:
            self._table(path, own, filter(self._code.reads, list(own)))
        for base in kind.__mro__[:-1]:
            if not is_library(base.__module__):
                self._waiting.append(((base,), base))
            if "__slots__" in vars(base):
                slots = [n for n, v in vars(base).items() if type(v) is MemberDescriptorType]
                self._attributes(path, value, filter(self._code.reads, slots), may_change=True)
        if issubclass(kind, dict):
            return self._dict(path, value)
        if issubclass(kind, list | tuple | deque):
            return self._items(path, value)
        return _Identity(value) if own is None and "__slots__" not in vars(kind) else None

    def _dict(self, path: Path, table: dict[Any, Any]) -> tuple[Any, ...]:
        self._table((*path, "[]"), table, keys := tuple(table))
        return keys

    def _table(self, path: Path, table: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key, value in self.watch.table(table, set(keys)).items():
            self._waiting.append(((*path, key), value))
            if type(value) in _NUMBERS and abs(value) < 2**63:
                self.numbers[(*path, key)] = table, key

    def _items(self, path: Path, sequence: Any) -> int:
        items = tuple(sequence)
        if not isinstance(sequence, tuple):
            self._kept.append(items)
            self.watch.probe(lambda: list(map(id, sequence)))
        self._waiting += (((*path, "[]", at), item) for at, item in enumerate(items))
        return len(items)

    def _attributes(
        self, path: Path, owner: Any, names: Iterable[str], may_change: bool = False
    ) -> None:
        for name in names:
            value = _attribute(owner, name)
            if may_change:
                self.watch.probe(partial(_attribute_id, owner, name))
                self._kept.append(value)
            self._waiting.append(((*path, name), value))

    def _class(self, path: Path, kind: Any) -> Any:
        if not is_library(kind.__module__):
            table = vars(kind)
            self.watch.probe(table.__len__)
            for name, value in table.items():
                runs = type(value) is FunctionType and value.__code__ in self._code.seen
                if runs or (self._code.reads(name) and not name.startswith(("__", "_abc"))):
                    self.watch.probe(partial(_entry_id, table, name))
                    self._kept.append(value)
                    self._waiting.append(((*path, name), value))
            self._waiting += (((base,), base) for base in kind.__bases__)
        return kind

    def _function(self, path: Path, function: FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        if code in self._code.seen:
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._attributes((*path, name), cell, ["cell_contents"], may_change=True)
            if not is_library(scope.get("__name__")):
                self._attributes(path, function, ("__defaults__", "__kwdefaults__"))
                self._table((scope.get("__name__"),), scope, named(code, "LOAD_GLOBAL"))
                for name in named(code, "IMPORT_NAME"):
                    self._waiting.append(((name,), sys.modules.get(name)))
                self._table(path, vars(function), filter(self._code.reads, list(vars(function))))
        return code

    def _python_module(self, module: ModuleType) -> None:
        if module is time or module is datetime:
            self.has_clock = True
        elif module is random:
            self.generators["random",] = random.random.__self__  # type: ignore[attr-defined]
        elif module is np.random or (module is np and "random" in self._code.users_names):
            self.generators["numpy.random",] = np.random.random.__self__  # type: ignore[attr-defined]
        elif not is_library(module.__name__):
            self._table((module.__name__,), vars(module), self._code.users_names)


class _Identity:
    """Equal only for the same object, which it keeps."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # the latter from an empty cell
        return None


def _attribute_id(owner: Any, name: str) -> int:
    return id(_attribute(owner, name))


def _entry_id(table: Any, name: str) -> int:
    return id(table.get(name))


def describe(path: Path) -> str:
    """As the user would write it."""
    hidden = {*MODULE_TABLES, "[]", "cell_contents"}
    return ".".join(str(getattr(key, "__name__", key)) for key in path if key not in hidden)
