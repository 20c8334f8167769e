"""ATen's arithmetic, reductions, views and indexing in ONNX. Arguments follow ATen's schemas."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from rollout.onnx.graph import Value, constant
from rollout.torch.tracing.nodes import (
    OPERATORS,
    Result,
    arange,
    cast,
    compare,
    entry,
    expand,
    node,
    positions,
    put,
    reshape,
    shaped,
    transpose,
    where,
    widened,
)

operator = partial(entry, OPERATORS)
_END = 2**63 - 1


def _pointwise(op: str, out: Result, *operands: Any) -> Value:
    return node(op, *(cast(operand, widened(out.dtype)) for operand in operands))


for _op in (
    *("Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Sign", "Erf", "Relu", "Mul", "Pow"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh"),
    "Atanh",
):
    OPERATORS[_op.lower()] = partial(_pointwise, _op)
OPERATORS["maximum"] = OPERATORS["clamp_min"] = partial(_pointwise, "Max")
OPERATORS["minimum"] = OPERATORS["clamp_max"] = partial(_pointwise, "Min")


def _rounding(op: str, out: Result, x: Value) -> Value:
    return node(op, x) if x.dtype.kind == "f" else x


def _sum_of(op: str, out: Result, x: Any, y: Any, alpha: float = 1) -> Value:
    return _pointwise(op, out, x, y if alpha == 1 else _pointwise("Mul", out, y, alpha))


def _logical(op: str, out: Result, *operands: Any) -> Value:
    return node(op, *(cast(operand, bool) for operand in operands))


def _bitwise(op: str, out: Result, *operands: Any) -> Value:
    if out.dtype == bool:
        return _logical(op, out, *operands)
    return _pointwise(f"Bitwise{op}", out, *operands)


def _comparison(op: str, out: Result, x: Any, y: Any) -> Value:
    def sample(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        return torch.from_numpy(np.empty((0,) if operand.shape else (), operand.dtype))

    dtype = torch.empty(0, dtype=torch.result_type(sample(x), sample(y))).numpy().dtype
    return compare(op, cast(x, widened(dtype)), y)


for _op in ("Floor", "Ceil", "Round"):
    OPERATORS[_op.lower()] = partial(_rounding, _op)
OPERATORS["add"] = partial(_sum_of, "Add")
for _op in ("And", "Or", "Xor", "Not"):
    OPERATORS[f"logical_{_op.lower()}"] = partial(_logical, _op)
    OPERATORS[f"bitwise_{_op.lower()}"] = partial(_bitwise, _op)
for _name, _op in {"eq": "Equal", "lt": "Less", "gt": "Greater"}.items():
    OPERATORS[_name] = partial(_comparison, _op)
OPERATORS["le"] = partial(_comparison, "LessOrEqual")
OPERATORS["ge"] = partial(_comparison, "GreaterOrEqual")


@operator("tanh")
def _tanh(out: Result, x: Value) -> Value:
    """In float32, the runtime's can exceed 1, which a squashed log-probability would show."""
    return node("Tanh", cast(x, np.float64))


@operator("sub")
def _sub(out: Result, x: Any, y: Any, alpha: float = 1) -> Value:
    if isinstance(y, Value) and y.op == "ReduceLogSumExp" and y.inputs[0] is x and alpha == 1:
        # As in `Categorical`. Not after a mask of -1e8, whose rounding shows in log-probabilities.
        axes = y.inputs[1]
        if x and x.op == "Gemm" and axes and len(axes.array) == 1 and y.attributes["keepdims"]:
            return node("LogSoftmax", x, axis=int(axes.array[0]) % len(x.shape))
    return _sum_of("Sub", out, x, y, alpha)


@operator("div")
def _div(out: Result, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        exact = _pointwise("Div", out, _pointwise("Sub", out, x, _remainder(out, x, y)), y)
        return _rounding("Round", out, exact)
    quotient = _pointwise("Div", out, x, y)
    return _trunc(out, quotient) if rounding_mode else quotient


@operator("trunc")
def _trunc(out: Result, x: Value) -> Value:
    return node("Mul", node("Sign", x), _rounding("Floor", out, node("Abs", x)))


@operator("fmod")
def _fmod(out: Result, x: Any, y: Any) -> Value:
    return node("Mod", cast(x, widened(out.dtype)), cast(y, widened(out.dtype)), fmod=1)


@operator("remainder")
def _remainder(out: Result, x: Any, y: Any) -> Value:
    if out.dtype.kind != "f":
        return _pointwise("Mod", out, x, y)
    rest, y = _fmod(out, x, y), cast(y, out.dtype)
    signs_differ = compare("Less", node("Mul", rest, node("Sign", y)), 0)
    return where(signs_differ, node("Add", rest, y), rest, out.dtype)


@operator("clamp")
def _clamp(out: Result, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _pointwise("Max", out, x, low)
    return x if high is None else _pointwise("Min", out, x, high)


@operator("hardtanh")
def _hardtanh(out: Result, x: Value, low: float = -1, high: float = 1) -> Value:
    return _clamp(out, x, low, high)


@operator("where")
def _where(out: Result, condition: Value, x: Any, y: Any) -> Value:
    return where(condition, x, y, out.dtype)


@operator("masked_fill")
def _masked_fill(out: Result, x: Value, mask: Value, filler: Any) -> Value:
    return where(mask, filler, x, out.dtype)


# New tensors


@operator("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided")
def _zeros(out: Result, *_: Any, **__: Any) -> Value:
    return expand(constant(0, out.dtype), out.shape)


@operator("ones ones_like new_ones")
def _ones(out: Result, *_: Any, **__: Any) -> Value:
    return expand(constant(1, out.dtype), out.shape)


@operator("full full_like new_full fill scalar_tensor")
def _full(out: Result, *arguments: Any, **_: Any) -> Value:
    return expand(cast(arguments[-1], out.dtype), out.shape)


@operator("copy")
def _copy(out: Result, target: Value, source: Any, non_blocking: bool = False) -> Value:
    return _full(out, source)


@operator("arange")
def _arange(out: Result, *bounds: float, **_: Any) -> Value:
    if len(bounds) == 1:
        return arange(out.shape[0])
    start, _end, step = (*bounds, 1)[:3]
    steps = cast(arange(out.shape[0]), np.result_type(start, step))
    return node("Add", node("Mul", steps, step), start)


# Views and copies


@operator("alias detach clone _to_copy lift_fresh lift_fresh_copy")
def _same(out: Result, x: Value, **_: Any) -> Value:
    return x


@operator("view _unsafe_view _reshape_alias squeeze unsqueeze")
def _view(out: Result, x: Value, *_: Any) -> Value:
    if any(isinstance(argument, torch.dtype) for argument in _):
        raise NotImplementedError
    return reshape(x, out.shape)


@operator("expand")
def _expand(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return expand(x, out.shape)


@operator("permute")
def _permute(out: Result, x: Value, order: list[int]) -> Value:
    return transpose(x, order)


@operator("transpose t")
def _transpose(out: Result, x: Value, one: int = 0, other: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[one], order[other] = order[other], order[one]
    return transpose(x, order)


@operator("slice")
def _slice(
    out: Result, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if out.shape == x.shape:
        return x
    if x.op == "Expand" and (source := x.inputs[0]) and source.shape == out.shape:
        return source
    return node("Slice", x, [start or 0], [_END if end is None else end], [dim], [step])


@operator("select")
def _select(out: Result, x: Value, dim: int, index: int) -> Value:
    if x.shape[dim] == 1:
        return reshape(x, out.shape)
    return node("Gather", x, constant(index), axis=dim)


@operator("flip")
def _flip(out: Result, x: Value, dims: list[int]) -> Value:
    return node("Slice", x, [-1] * len(dims), [-_END] * len(dims), dims, [-1] * len(dims))


@operator("repeat")
def _repeat(out: Result, x: Value, repeats: list[int]) -> Value:
    return node("Tile", reshape(x, (1,) * (len(repeats) - len(x.shape)) + x.shape), repeats)


@operator("cat")
def _cat(out: Result, parts: list[Value], dim: int = 0) -> Value:
    parts = [part for part in parts if len(part.shape) == len(out.shape)]  # torch skips `(0,)`
    return node("Concat", *(cast(part, out.dtype) for part in parts), axis=dim)


@operator("diagonal")
def _diagonal(out: Result, x: Value, offset: int = 0, one: int = 0, other: int = 1) -> Value:
    pair = [one % len(x.shape), other % len(x.shape)]
    x = transpose(x, [axis for axis in range(len(x.shape)) if axis not in pair] + pair)
    *lead, height, width = x.shape
    first = offset if offset >= 0 else -offset * width
    places = node("Add", node("Mul", arange(out.shape[-1]), width + 1), first)
    return node("Gather", reshape(x, [*lead, height * width]), places, axis=-1)


def _triangle(upper: int, out: Result, x: Value, diagonal: int = 0) -> Value:
    return node("Trilu", cast(x, widened(x.dtype)), constant(diagonal), upper=upper)


OPERATORS["tril"], OPERATORS["triu"] = partial(_triangle, 0), partial(_triangle, 1)


# Indexing


@operator("gather")
def _gather(out: Result, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return node("GatherElements", x, index, axis=dim)


@operator("index_select")
def _index_select(out: Result, x: Value, dim: int, index: Value) -> Value:
    return reshape(node("Gather", x, index, axis=dim), out.shape)


@operator("embedding")
def _embedding(out: Result, table: Value, index: Value, *_: Any) -> Value:
    return node("Gather", table, index)


@operator("scatter")
def _scatter(out: Result, x: Value, dim: int, index: Value, source: Any, **how: str) -> Value:
    source = cast(source, x.dtype)
    if source.shape and source.shape != index.shape:
        source = node("Slice", source, [0] * len(index.shape), index.shape)
    reduction = how.get("reduce", "none")[:4].replace("mult", "mul")
    source = expand(source, index.shape)
    return node("ScatterElements", x, index, source, axis=dim, reduction=reduction)


OPERATORS["scatter_add"] = partial(_scatter, reduce="add")


@operator("index _unsafe_index")
def _index(out: Result | None, x: Value, indices: list[Value | None]) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes, common = list(given), np.broadcast_shapes(*(index.shape for index in given.values()))
    rest = [axis for axis in range(len(x.shape)) if axis not in given]
    lead = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # as in NumPy
    kept = tuple(x.shape[axis] for axis in rest)
    shape = kept[:lead] + common + kept[lead:]
    if len(axes) == 1:
        return shaped(node("Gather", x, given[lead], axis=lead), shape)
    columns = (reshape(expand(cast(i, np.int64), common), (*common, 1)) for i in given.values())
    picked = node("GatherND", transpose(x, axes + rest), node("Concat", *columns, axis=-1))
    front, back = list(range(len(common))), list(range(len(common), len(shape)))
    return transpose(shaped(picked, common + kept), back[:lead] + front + back[lead:])


@operator("index_put")
def _index_put(
    out: Result, x: Value, indices: list[Value | None], values: Any, accumulate: bool = False
) -> Value:
    places, values = _index(None, positions(x.shape), indices), cast(values, x.dtype)
    values = reshape(values, values.shape[max(0, len(values.shape) - len(places.shape)) :])
    return put(x, places, values, reduction="add" if accumulate else "none")


# Reductions


def _axes(dim: Any) -> list[int]:
    return [] if dim is None else [dim] if isinstance(dim, int) else list(dim)


def _reduction(
    op: str, out: Result, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if not x.shape:
        return x
    return node(op, cast(x, widened(out.dtype)), _axes(dim) or None, keepdims=int(keepdim))


def _quantifier(op: str, out: Result, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if math.prod(x.shape) == math.prod(out.shape):
        return reshape(cast(x, bool), out.shape)
    ones = cast(cast(x, bool), np.uint8)
    return node(op, ones, _axes(dim) or None, keepdims=int(keepdim))


def _arg(op: str, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None:
        return reshape(_arg(op, out, reshape(x, [math.prod(x.shape)]), 0), out.shape)
    x = x if x.dtype.kind == "f" else cast(x, np.float64)
    return Value(op, [x], np.int64, axis=dim, keepdims=int(keepdim))


def _extreme(op: str, out: Any, x: Value, *arguments: Any) -> Any:
    if not isinstance(out, Result):
        values = _reduction(f"Reduce{op}", out[0], x, *arguments)
        return values, _arg(f"Arg{op}", out[1], x, *arguments)
    return _pointwise(op, out, x, *arguments) if arguments else _reduction(f"Reduce{op}", out, x)


for _op in ("Sum", "Mean", "Prod", "LogSumExp"):
    OPERATORS[_op.lower()] = partial(_reduction, f"Reduce{_op}")
for _op in ("Max", "Min"):
    OPERATORS[_op.lower()] = partial(_extreme, _op)
    OPERATORS[f"a{_op.lower()}"] = partial(_reduction, f"Reduce{_op}")
    OPERATORS[f"arg{_op.lower()}"] = partial(_arg, f"Arg{_op}")
OPERATORS["all"] = OPERATORS["_is_all_true"] = partial(_quantifier, "ReduceMin")
OPERATORS["any"] = OPERATORS["_is_any_true"] = partial(_quantifier, "ReduceMax")


@operator("cumsum")
def _cumsum(out: Result, x: Value, dim: int, dtype: Any = None) -> Value:
    return node("CumSum", cast(x, widened(out.dtype)), constant(dim))


@operator("topk")
def _topk(out: Any, x: Value, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    x = cast(x, widened(x.dtype))
    places = Value("TopK", [x, constant([k])], np.int64, axis=dim, largest=int(largest))
    places.output = 1, 2
    return node("GatherElements", x, places, axis=dim), places


@operator("sort")
def _sort(out: Any, x: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _topk(out, x, x.shape[dim], dim, descending)
