"""ATen's network layers in ONNX. Arguments follow ATen's schemas."""

import math
from functools import partial
from typing import Any

from rollout.onnx.graph import Value, constant
from rollout.torch.tracing.nodes import (
    OPERATORS,
    Result,
    cast,
    entry,
    expand,
    node,
    reshape,
    shaped,
    widened,
)

operator = partial(entry, OPERATORS)


def _quick_tanh(x: Value) -> Value:
    """Into a layer, a tanh need not be exact in its last bits."""
    chain: list[Any] = [x]
    for op in ("Cast", "Tanh", "Cast"):
        if chain[-1].op != op:
            return x
        chain.append(chain[-1].inputs[0])
    return shaped(node("Tanh", chain[-1]), x.shape) if chain[-1].dtype == x.dtype else x


@operator("linear")
def _linear(out: Result, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if len(weight.shape) != 2:
        raise NotImplementedError
    rows = reshape(_quick_tanh(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    product = node("Gemm", rows, weight, bias, transB=1)
    return reshape(shaped(product, (rows.shape[0], weight.shape[0])), out.shape)


@operator("matmul mm bmm mv dot")
def _matmul(out: Result, x: Value, y: Value) -> Value:
    return node("MatMul", cast(x, widened(out.dtype)), cast(y, widened(out.dtype)))


def _per_axis(sizes: Any, axes: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * (axes // len(sizes))


@operator("convolution")
def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *how: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = how
    each = partial(_per_axis, axes=len(weight.shape) - 2)
    window = {"strides": each(stride), "pads": each(padding) * 2, "dilations": each(dilation)}
    if transposed:
        window["output_padding"] = each(extra)
    return node("ConvTranspose" if transposed else "Conv", x, weight, bias, group=groups, **window)


def _pool(
    op: str, axes: int, out: Result, x: Value, kernel: Any, stride: Any, padding: Any, **how: Any
) -> Value:
    each = partial(_per_axis, axes=axes)
    x = reshape(x, (1, *x.shape)[-axes - 2 :])
    window = {"kernel_shape": each(kernel), "strides": each(stride or kernel)}
    pooled = node(op, x, pads=each(padding) * 2, **window, **how)
    return reshape(shaped(pooled, (1, *out.shape)[-axes - 2 :]), out.shape)


def _max_pool(
    axes: int,
    out: Result,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Value:
    how = {"dilations": _per_axis(dilation, axes), "ceil_mode": int(ceil)}
    return _pool("MaxPool", axes, out, x, kernel, stride, padding, **how)


def _avg_pool(
    axes: int,
    out: Result,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
) -> Value:
    how = {"count_include_pad": int(count_padding), "ceil_mode": int(ceil)}
    return _pool("AveragePool", axes, out, x, kernel, stride, padding, **how)


def _adaptive_pool(op: str, axes: int, out: Any, x: Value, sizes: Any) -> Any:
    pairs = list(zip(x.shape[-axes:], _per_axis(sizes, axes), strict=True))
    if any(before % after for before, after in pairs):
        raise NotImplementedError
    return _pool(op, axes, out, x, [before // after for before, after in pairs], (), 0)


for _axes in (1, 2, 3):
    OPERATORS[f"max_pool{_axes}d"] = partial(_max_pool, _axes)
    OPERATORS[f"avg_pool{_axes}d"] = partial(_avg_pool, _axes)
    OPERATORS[f"adaptive_avg_pool{_axes}d"] = partial(_adaptive_pool, "AveragePool", _axes)


@operator("pad")
def _pad(out: Result, x: Value, pads: list[int], mode: str = "constant", filler: Any = 0) -> Value:
    if mode == "circular":
        raise NotImplementedError
    pads = [*pads, *[0] * (2 * len(x.shape) - len(pads))]
    mode, x = mode.replace("replicate", "edge"), cast(x, widened(x.dtype))
    return node("Pad", x, pads[-2::-2] + pads[::-2], filler or 0, mode=mode)


@operator("constant_pad_nd")
def _constant_pad(out: Result, x: Value, pads: list[int], filler: float = 0) -> Value:
    return _pad(out, x, pads, "constant", filler)


@operator("layer_norm")
def _layer_norm(
    out: Result,
    x: Value,
    shape: list[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    weight = weight or expand(constant(1, x.dtype), shape)
    return node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))


def _softmax(op: str, out: Result, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    x, dim = cast(x, out.dtype), dim % len(x.shape)
    if op == "Softmax" and (x.op, x.attributes) == ("LogSoftmax", {"axis": dim}):
        return node("Exp", x)
    return node(op, x, axis=dim)


OPERATORS["softmax"] = OPERATORS["_softmax"] = partial(_softmax, "Softmax")
OPERATORS["log_softmax"] = OPERATORS["_log_softmax"] = partial(_softmax, "LogSoftmax")


@operator("leaky_relu")
def _leaky_relu(out: Result, x: Value, slope: float = 0.01) -> Value:
    return node("LeakyRelu", x, alpha=float(slope))


@operator("elu")
def _elu(out: Result, x: Value, alpha: float = 1, scale: float = 1, rate: float = 1) -> Value:
    if rate != 1:
        raise NotImplementedError
    result = node("Elu", x, alpha=float(alpha))
    return result if scale == 1 else node("Mul", result, scale)


def _gates(gates: Value, count: int, size: int) -> list[Value]:
    return [node("Slice", gates, [at * size], [(at + 1) * size], [1]) for at in range(count)]


@operator("lstm_cell")
def _lstm_cell(out: Any, x: Value, state: list[Value], *weights: Value | None) -> Any:
    (h, c), (w_x, w_h, b_x, b_h) = state, (*weights, None, None)[:4]
    both = node("Add", node("Gemm", x, w_x, b_x, transB=1), node("Gemm", h, w_h, b_h, transB=1))
    enter, keep, _, leave = _gates(node("Sigmoid", both), 4, h.shape[1])
    new = node("Tanh", _gates(both, 3, h.shape[1])[2])
    c = node("Add", node("Mul", keep, c), node("Mul", enter, new))
    return node("Mul", leave, node("Tanh", c)), c


@operator("gru_cell")
def _gru_cell(out: Result, x: Value, h: Value, *weights: Value | None) -> Value:
    (w_x, w_h, b_x, b_h), size = (*weights, None, None)[:4], h.shape[1]
    of_x, of_h = node("Gemm", x, w_x, b_x, transB=1), node("Gemm", h, w_h, b_h, transB=1)
    reset, keep = _gates(node("Sigmoid", node("Add", of_x, of_h)), 2, size)
    recalled = node("Mul", reset, _gates(of_h, 3, size)[2])
    new = node("Tanh", node("Add", _gates(of_x, 3, size)[2], recalled))
    return node("Add", new, node("Mul", keep, node("Sub", h, new)))
