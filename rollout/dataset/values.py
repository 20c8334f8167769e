"""Python values as JSON. What JSON lacks is an object with a single key that starts with `$`."""

import dataclasses
import enum
import math
import reprlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, MappingView
from contextlib import suppress
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rollout import _tree as tree
from rollout._codec import codecs
from rollout.dataset import standard
from rollout.dataset.errors import DatasetError
from rollout.dataset.stand_ins import Instance, StandIn, class_name, is_named_tuple, named_tuple

MAX_DEPTH = 64
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_repr = reprlib.Repr()
_repr.maxother = 1000


class Encoder:
    """Turns values into what JSON holds. `on_stand_in` hears of each type that it cannot keep."""

    def __init__(self, on_stand_in: Callable[[str], None]) -> None:
        self.on_stand_in = on_stand_in
        self._parents: list[int] = []
        # By id, the plain objects of the value at hand, with their numbers. Each is stored once,
        # since there may be countless paths to it.
        self._objects: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if kind is str:
            return value if is_text(value) else {"$str": list(map(ord, value))}
        if kind is bool or value is None:
            return value
        if not self._parents:
            self._objects.clear()
        if id(value) in self._objects:
            return {"$same": self._objects[id(value)][0]}
        if id(value) in self._parents or len(self._parents) > MAX_DEPTH:
            return self._stand_in(value, "...")
        self._parents.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._parents.pop()

    def dtype(self, dtype: np.dtype) -> Any:
        return self(dtype_to_descr(dtype))

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            if all(is_text(key) and not key.startswith("$") for key in value):
                return {key: self(item) for key, item in value.items()}
            return {"$dict": [[self(key), self(item)] for key, item in value.items()]}
        if kind is list:
            return list(map(self, value))
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": list(map(self, value))}
        if kind is bytes:
            return {"$bytes": _base64(value)}
        if kind is complex:
            return {"$complex": [self(value.real), self(value.imag)]}
        if kind is np.ndarray and value.dtype == object:
            return {"$objects": [list(value.shape), list(map(self, value.flat))]}
        if kind is np.ndarray and not value.dtype.hasobject:
            return {"$array": [self.dtype(value.dtype), value.shape, _base64(value.tobytes())]}
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            plain = value.item() if is_number(value.dtype) else np.asarray(value)
            return {"$scalar": [self.dtype(value.dtype), self(plain)]}
        if kind is tree.Ragged:
            return {"$ragged": [self(value.values), self(value.offsets)]}
        if kind is GraphInstance:
            return {"$graph": list(map(self, value))}
        if kind is StandIn:
            return {"$standin": [value.type, self(value.value)]}
        if kind is Instance:
            return self._object(value, vars(value))
        with suppress(Exception):  # the object's own code may fail in any way
            return self._foreign(value)
        return self._stand_in(value, "...")

    def _foreign(self, value: Any) -> Any:
        name = class_name(value)
        if codec := codecs.registered.get(name.encode()):
            return {"$codec": [name, _base64(codec.encode(value))]}
        if parts := standard.take_apart(value):
            return {"$standard": list(map(self, parts))}
        if is_named_tuple(value):
            return {"$namedtuple": [name, list(value._fields), list(map(self, value))]}
        contents = _contents(value)
        if contents is None and (fields := _fields(value)):
            self.on_stand_in(name)
            return self._object(value, fields)
        return self._stand_in(value, self(_repr.repr(value) if contents is None else contents))

    def _object(self, value: Any, fields: dict[str, Any]) -> Any:
        number = len(self._objects)
        self._objects[id(value)] = number, value
        pairs = [[self(name), self(field)] for name, field in fields.items()]
        return {"$object": [class_name(value), number, pairs]}

    def _stand_in(self, value: Any, contents: Any) -> Any:
        self.on_stand_in(class_name(value))
        return {"$standin": [class_name(value), contents]}


def decode(coded: Any, objects: dict[int, Instance] | None = None) -> Any:
    """`objects` are the plain objects so far of the value that `coded` is part of."""
    if type(coded) not in (list, dict):
        return coded
    objects = {} if objects is None else objects
    if type(coded) is list:
        return [decode(item, objects) for item in coded]
    tag = next(iter(coded), "")
    if not tag.startswith("$"):
        return {key: decode(item, objects) for key, item in coded.items()}
    if tag == "$same":
        return objects[coded[tag]]
    if tag == "$object":
        name, number, fields = coded[tag]
        instance = objects[number] = Instance(name)
        vars(instance).update(decode(fields, objects))
        return instance
    return _DECODERS[tag](decode(coded[tag], objects))


def agree(stored: Any, given: Any) -> bool:
    """Whether two encoded values are equal, as far as the format's version kept the stored one."""
    match stored, given:
        case {"$standin": [name, _]}, {"$object": [other, *_]}:
            return name == other
        case {"$standin": [name, contents]}, {"$standard": _} | {"$namedtuple": _}:
            items = _contents(value := decode(given))
            kept = Encoder(lambda _: None)(_repr.repr(value) if items is None else items)
            return name == class_name(value) and agree(contents, kept)
        case dict(), dict():
            return stored.keys() == given.keys() and all(agree(stored[k], given[k]) for k in stored)
        case list(), list():
            return len(stored) == len(given) and all(map(agree, stored, given))
    return stored == given


def decode_dtype(coded: Any) -> np.dtype:
    return descr_to_dtype(decode(coded))


def is_number(dtype: np.dtype) -> bool:
    """Whether Arrow and Python both have such numbers."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


def is_text(value: Any) -> bool:
    """Whether it is a string that UTF-8 can hold, which is one without surrogates."""
    return type(value) is str and (
        value.isascii() or value.encode(errors="replace").decode() == value
    )


def _contents(value: Any) -> Any:
    """What a `StandIn` keeps of a container, an enum, a dataclass or a tensor; else None."""
    if isinstance(value, enum.Enum):
        return {"name": value.name, "value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_named_tuple(value):
        return value._asdict()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset | MappingView):
        return list(value)  # type: ignore[arg-type]
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        return array
    return None


def _fields(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and slots. A class that is written in C has state that they miss."""
    members = [item for base in type(value).__mro__[:-1] for item in vars(base).items()]
    if any(name == "__new__" and type(new) is BuiltinFunctionType for name, new in members):
        return {}
    slots = [name for name, member in members if type(member) is MemberDescriptorType]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return filled | getattr(value, "__dict__", {})


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _array(descr: Any, shape: list[int], data: str) -> np.ndarray:
    if (dtype := descr_to_dtype(descr)).hasobject:  # whose bytes NumPy would follow as pointers
        raise DatasetError(f"expected the bytes of an array without objects, found {dtype}")
    return np.ndarray(shape, dtype, bytearray(b64decode(data)))


def _registered(name: str, data: str) -> Any:
    codec = codecs.registered.get(name.encode())
    return codec.decode(b64decode(data)) if codec else StandIn(name, b64decode(data))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "$int": lambda digits: int(digits, 16),
    "$float": float,
    "$str": lambda points: "".join(map(chr, points)),
    "$dict": dict,
    "$bytes": b64decode,
    "$complex": lambda parts: complex(*parts),
    "$objects": lambda parts: tree.objects(parts[1]).reshape(parts[0]),
    "$array": lambda parts: _array(*parts),
    "$scalar": lambda parts: np.asarray(parts[1], descr_to_dtype(parts[0]))[()],
    "$ragged": lambda parts: tree.Ragged(*parts),
    "$graph": lambda parts: GraphInstance(*parts),
    "$standard": lambda parts: standard.build(*parts),
    "$namedtuple": lambda parts: named_tuple(*parts),
    "$standin": lambda parts: StandIn(*parts),
    "$codec": lambda parts: _registered(*parts),
}
