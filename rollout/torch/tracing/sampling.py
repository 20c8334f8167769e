"""ATen's random operations, as arithmetic on noise that depends on nothing but its shape.

The noise is an input of the graph, so torch's generators and their seeds rule it as in eager mode.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.onnx.graph import Value
from rollout.torch.tracing.nodes import REWRITES, compare, entry, node, shaped
from rollout.torch.tracing.rewrites import require

rewrite = partial(entry, REWRITES)

NOISE = frozenset({"uniform_", "normal_", "exponential_", "random_"})
_GAMMA_TRIES = 8  # each is accepted with a chance above 0.95


def _new(fill: str, size: Any, generator: Any = None, **options: Any) -> Tensor:
    empty = torch.empty_like if isinstance(size, Tensor) else torch.empty
    return getattr(empty(size, **options), fill)(generator=generator)


_uniform, _normal = partial(_new, "uniform_"), partial(_new, "normal_")
REWRITES.update(rand=_uniform, rand_like=_uniform, randn=_normal, randn_like=_normal)


@rewrite("randint")
def _randint(*arguments: Any, generator: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    low, high, size = (0, *arguments)[-3:]
    return torch.empty(size, dtype=dtype or torch.int64).random_(low, high, generator=generator)


@rewrite("randint_like")
def _randint_like(x: Tensor, *bounds: Any, dtype: Any = None, **options: Any) -> Tensor:
    return _randint(*map(int, bounds), x.shape, dtype=dtype or x.dtype, **options)


@rewrite("randperm")
def _randperm(size: int, generator: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    return _uniform([size], generator, dtype=torch.float64).argsort().to(dtype or torch.int64)


@rewrite("normal")
def _gaussian(mean: Any, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    if size is None:
        tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
        size, options["dtype"] = tensors[0].shape, tensors[0].dtype
    require(torch.as_tensor(std) >= 0, "normal expects all elements of std >= 0.0")
    return _normal(size, **options) * std + mean


@rewrite("bernoulli")
def _bernoulli(x: Tensor, p: Any = None, generator: Any = None) -> Tensor:
    p = torch.as_tensor(x if p is None else p)
    require((p >= 0) & (p <= 1), "bernoulli expected probabilities from 0 to 1")
    return (_uniform(x.shape, generator, dtype=torch.result_type(p, 1.0)) < p).to(x.dtype)


@rewrite("bernoulli_")
def _bernoulli_in_place(x: Tensor, p: Any = 0.5, generator: Any = None) -> Tensor:
    return x.copy_(_bernoulli(x, p, generator))


@rewrite("native_dropout")
def _dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    p = 0 if training is False else p
    kept = _bernoulli(x, 1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept.bool()


@rewrite("cauchy")
def _cauchy(x: Tensor, median: float = 0, sigma: float = 1, generator: Any = None) -> Tensor:
    return median + sigma * (math.pi * (_uniform(x, generator) - 0.5)).tan()


@rewrite("log_normal")
def _log_normal(x: Tensor, mean: float = 1, std: float = 2, generator: Any = None) -> Tensor:
    return (_normal(x, generator) * std + mean).exp()


def are_probabilities(p: Value) -> Value:
    """Where it is false, torch's `multinomial` raises."""
    source = p.inputs[0] if p.op == "Exp" else p
    if source and (p.op, source.op) in {("Exp", "LogSoftmax"), ("Softmax", "Softmax")}:
        return shaped(compare("Equal", source, source), p.shape)  # only NaN is left to rule out
    shares = node("Div", p, node("Abs", node("ReduceSum", p, [-1])))
    return shaped(compare("GreaterOrEqual", shares, 0), p.shape)


@rewrite("multinomial")
def _multinomial(p: Tensor, draws: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """The first arrivals of exponential clocks, which is how torch makes a single draw."""
    if draws > 1 and replacement:
        repeated = p.unsqueeze(-2).expand(*p.shape[:-1], draws, -1)
        return _multinomial(repeated, 1, generator=generator).squeeze(-1)
    speeds = p / _new("exponential_", p, generator)
    return speeds.argmax(-1, keepdim=True) if draws == 1 else speeds.topk(draws).indices


def _log_gamma_sample(shape: Tensor, generator: Any) -> Tensor:
    """Marsaglia and Tsang's method for `shape + 1`, then scaled down to `shape`."""
    shape, tries = shape.double(), (*shape.shape, _GAMMA_TRIES)
    d = shape.unsqueeze(-1) + 2 / 3
    x = _normal(tries, generator).double()
    root = 1 + x / (9 * d).sqrt()
    v = (root * root * root).clamp_min(1e-300)
    bound = x * x / 2 + d * (1 - v + v.log())
    accepted = _uniform(tries, generator).double().log() < bound
    sample = (d * v).gather(-1, accepted.double().argmax(-1, keepdim=True)).squeeze(-1)
    return sample.log() - _new("exponential_", shape, generator) / shape


@rewrite("_standard_gamma")
def _gamma(shape: Tensor, generator: Any = None) -> Tensor:
    sample = _log_gamma_sample(shape, generator).exp()
    return sample.to(shape.dtype).clamp_min(torch.finfo(shape.dtype).tiny)


@rewrite("_sample_dirichlet")
def _dirichlet(shape: Tensor, generator: Any = None) -> Tensor:
    limits = torch.finfo(shape.dtype)
    sample = _log_gamma_sample(shape, generator).softmax(-1).to(shape.dtype)
    return sample.clamp(limits.tiny, 1 - limits.eps / 2)
