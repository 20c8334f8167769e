"""A graph of ONNX operators, and its bytes.

The few messages are encoded here, since importing `onnx` takes longer than compiling a network.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

OPSET, IR_VERSION = 18, 8
# The numbers of onnx.proto's TensorProto.DataType.
TYPES = {
    np.dtype(code): number
    for code, number in {"f4": 1, "u1": 2, "i1": 3, "u2": 4, "i2": 5, "i4": 6, "i8": 7}.items()
} | {np.dtype(code): number for code, number in {"?": 9, "f2": 10, "f8": 11, "u4": 12}.items()}

Shape = Sequence[int | str]

_serials = count()


class Value:
    """The result of an operator on other values. Without an operator, it is fed to the graph."""

    __slots__ = ("array", "attributes", "dtype", "inputs", "op", "output", "serial", "shape")

    def __init__(
        self, op: str, inputs: Sequence["Value | None"], dtype: Any, **attributes: Any
    ) -> None:
        self.op, self.inputs, self.attributes = op, inputs, attributes
        self.dtype = np.dtype(dtype)
        self.output = 0, 1  # which of how many results of the operator
        self.shape: Any = None  # where it is known
        self.array: Any = None  # of a constant
        self.serial = next(_serials)


def fed(dtype: Any, shape: Iterable[int]) -> Value:
    value = Value("", (), dtype)
    value.shape = tuple(shape)
    return value


def constant(array: Any, dtype: Any = None) -> Value:
    with np.errstate(over="ignore"):
        array = np.array(array, order="C").astype(dtype or np.asarray(array).dtype, copy=False)
    value = fed(array.dtype, array.shape)
    value.array = array
    return value


def ancestors(values: Iterable[Value]) -> list[Value]:
    """These and all that they are computed from, each after its inputs."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += filter(None, value.inputs)
    return sorted(found, key=lambda value: value.serial)


class Graph:
    """What `outputs` need. Graphs that differ only in what they are fed have the same `key`."""

    def __init__(self, outputs: Sequence[Value], inputs: Sequence[Value] = ()) -> None:
        self.values = ancestors([*outputs, *inputs])
        self.leaves = [value for value in self.values if not value.op]
        self.outputs = outputs
        self.names = names = {value: f"v{at}" for at, value in enumerate(self.values)}
        self.key = (
            *(
                (v.op, v.dtype, v.output, *map(names.get, v.inputs), repr(v.attributes))  # type: ignore[arg-type]
                for v in self.values
            ),
            *map(names.get, outputs),
        )

    def encode(
        self,
        names: Mapping[Value, str] = {},
        shapes: Mapping[Value, Shape] = {},
        stored: Mapping[Value, np.ndarray] = {},
        metadata: Mapping[str, str] = {},
    ) -> bytes:
        """A model whose inputs are the leaves that are not `stored` in it."""
        names = {**self.names, **names}

        def declared(value: Value) -> bytes:
            return _declaration(names[value], value.dtype, shapes.get(value))

        graph = [
            *(_field(1, _node(value, names)) for value in self.values if value.op),
            _field(2, "policy"),
            *(_field(5, _tensor(names[value], array)) for value, array in stored.items()),
            *(_field(11, declared(value)) for value in self.leaves if value not in stored),
            *(_field(12, declared(value)) for value in self.outputs),
        ]
        notes = (_field(1, key) + _field(2, text) for key, text in metadata.items())
        head = _field(1, IR_VERSION) + _field(2, "rollout") + _field(8, _field(2, OPSET))
        return head + _field(7, b"".join(graph)) + _repeated(14, notes)


def _node(value: Value, names: Mapping[Value, str]) -> bytes:
    (used, results), name = value.output, names[value]
    inputs = ("" if each is None else names[each] for each in value.inputs)
    outputs = (name if at == used else f"{name}_{at}" for at in range(results))
    attributes = (_attribute(*item) for item in value.attributes.items())
    return (
        _repeated(1, inputs)
        + _repeated(2, outputs)
        + _field(4, value.op)
        + _repeated(5, attributes)
    )


def _attribute(name: str, value: float | str | Sequence[int]) -> bytes:
    if isinstance(value, float):
        kind, body = 1, _varint(2 << 3 | 5) + struct.pack("<f", value)
    elif isinstance(value, int):
        kind, body = 2, _field(3, value)
    elif isinstance(value, str):
        kind, body = 3, _field(4, value)
    else:
        kind, body = 7, _repeated(8, value)
    return _field(1, name) + body + _field(20, kind)


def _tensor(name: str, array: np.ndarray) -> bytes:
    head = _repeated(1, array.shape) + _field(2, TYPES[array.dtype]) + _field(8, name)
    return head + _field(9, array.tobytes())


def _declaration(name: str, dtype: np.dtype, shape: Shape | None) -> bytes:
    kind = _field(1, TYPES[dtype])
    if shape is not None:
        kind += _field(2, _repeated(1, (_field(1 + isinstance(n, str), n) for n in shape)))
    return _field(1, name) + _field(2, _field(1, kind))


def _repeated(number: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join(_field(number, value) for value in values)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    body = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 127:
        groups.append(number & 127 | 128)
        number >>= 7
    return bytes([*groups, number])
