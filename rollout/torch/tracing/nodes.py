"""Builds ONNX nodes for the tables of `operators` and `layers`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rollout.onnx.graph import TYPES, Value, constant

F = TypeVar("F", bound=Callable[..., Any])


class Result(NamedTuple):
    """What torch made of an operation."""

    dtype: np.dtype
    shape: tuple[int, ...]


# By an operation's name: a function of its `Result` and its arguments, with values for tensors.
# The recorder casts what that returns. It may raise `NotImplementedError` for some arguments.
OPERATORS: dict[str, Callable[..., Any]] = {}
# The same for functions of tensors, whose own operations are then recorded.
REWRITES: dict[str, Callable[..., Any]] = {}


def entry(table: dict[str, Any], names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def node(op: str, first: Value, *others: Any, **attributes: Any) -> Value:
    """Numbers take the dtype of `first`, as the result does, and lists are of integers."""
    inputs = [first]
    for other in others:
        is_ready = other is None or isinstance(other, Value)
        dtype = np.int64 if isinstance(other, list | tuple) else first.dtype
        inputs.append(other if is_ready else constant(other, dtype))
    return Value(op, inputs, first.dtype, **attributes)


def compare(op: str, one: Value, other: Any) -> Value:
    return Value(op, [one, cast(other, one.dtype)], bool)


def where(condition: Value, one: Any, other: Any, dtype: Any) -> Value:
    dtype = widened(dtype)
    return Value("Where", [cast(condition, bool), cast(one, dtype), cast(other, dtype)], dtype)


def cast(value: Any, dtype: Any) -> Value:
    if not isinstance(value, Value):
        return constant(value, dtype)
    if value.dtype == dtype:
        return value
    return shaped(Value("Cast", [value], dtype, to=TYPES[np.dtype(dtype)]), value.shape)


def widened(dtype: Any) -> np.dtype:
    """The runtime has little arithmetic for booleans and short integers."""
    return np.dtype(dtype if np.dtype(dtype).kind == "f" else np.int64)


def shaped(value: Value, shape: Any) -> Value:
    value.shape = shape
    return value


def reshape(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if value.op == "Reshape":
        value = value.inputs[0]  # type: ignore[assignment]
    if value.shape == shape:
        return value
    return shaped(node("Reshape", value, shape, allowzero=1), shape)


def expand(value: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    return value if value.shape == shape else shaped(node("Expand", value, shape), shape)


def transpose(value: Value, order: Sequence[int]) -> Value:
    order = [axis % len(order) for axis in order]
    if order == sorted(order):
        return value
    shape = tuple(value.shape[axis] for axis in order)
    long = [axis for axis in order if value.shape[axis] != 1]
    if long == sorted(long):
        return reshape(value, shape)
    return shaped(node("Transpose", value, perm=order), shape)


def distinct(outputs: Iterable[Value]) -> list[Value]:
    """Each output of a graph needs a node of its own."""
    values: list[Value] = []
    for value in outputs:
        is_own = value.op and value not in values
        values.append(value if is_own else shaped(node("Identity", value), value.shape))
    return values


def arange(size: int) -> Value:
    return shaped(node("Range", constant(0), size, 1), (size,))


def positions(shape: Sequence[int]) -> Value:
    """Of each item in a flat array."""
    return reshape(arange(int(np.prod(shape))), shape)


def put(target: Value, places: Value, values: Value, **attributes: Any) -> Value:
    """`target` with `values` at its flat positions `places`."""
    values = expand(cast(values, target.dtype), places.shape)
    flat = (reshape(each, [int(np.prod(each.shape))]) for each in (target, places, values))
    return reshape(node("ScatterElements", *flat, **attributes), target.shape)
