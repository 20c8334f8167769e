"""Python values as JSON. What JSON lacks is an object with a single key that starts with `$`."""

import dataclasses
import enum
import math
import reprlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rollout import codecs, tree

MAX_DEPTH = 64
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_repr = reprlib.Repr()
_repr.maxother = 1000


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Takes the place of an object that only its own class could rebuild."""

    type: str
    #: Its fields or items if it is a dataclass, an enum or a container; otherwise its `repr`.
    value: Any = dataclasses.field(hash=False)


class Encoder:
    """Turns values into what JSON holds. `on_stand_in` hears of each type that it cannot keep."""

    def __init__(self, on_stand_in: Callable[[str], None]) -> None:
        self.on_stand_in = on_stand_in
        self._parents: list[int] = []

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
        with suppress(Exception):  # the object's own code may fail in any way
            if codec := codecs.registered.get(_name(value).encode()):
                return {"$codec": [_name(value), _base64(codec.encode(value))]}
            return self._stand_in(value, self(_contents(value)))
        return self._stand_in(value, "...")

    def _stand_in(self, value: Any, contents: Any) -> Any:
        self.on_stand_in(_name(value))
        return {"$standin": [_name(value), contents]}


def decode(coded: Any) -> Any:
    if type(coded) is list:
        return list(map(decode, coded))
    if type(coded) is not dict:
        return coded
    tag = next(iter(coded), "")
    if not tag.startswith("$"):
        return {key: decode(item) for key, item in coded.items()}
    return _DECODERS[tag](decode(coded[tag]))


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
    if isinstance(value, enum.Enum):
        return {"name": value.name, "value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        return array
    return _repr.repr(value)


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _array(descr: Any, shape: list[int], data: str) -> np.ndarray:
    return np.ndarray(shape, descr_to_dtype(descr), bytearray(b64decode(data)))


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
    "$standin": lambda parts: StandIn(*parts),
    "$codec": lambda parts: _registered(*parts),
}
