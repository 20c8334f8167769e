"""ATen operations that ONNX lacks, or computes too roughly, in terms of others."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rollout.torch.errors import CompileError
from rollout.torch.tracing.nodes import REWRITES, entry

rewrite = partial(entry, REWRITES)
_SHIFT = 10  # from there on, Stirling's series has about 12 digits

REWRITES.update(
    var_mean=lambda x, dim=None, *rest, **how: _with_mean(torch.var(x, dim, *rest, **how), x, dim),
    std_mean=lambda x, dim=None, *rest, **how: _with_mean(torch.std(x, dim, *rest, **how), x, dim),
    ne=lambda x, y: ~(x == y),
    rsub=lambda x, y, alpha=1: torch.add(-x if alpha == 1 else x * -alpha, y),
    floor_divide=partial(torch.div, rounding_mode="floor"),
    rsqrt=lambda x: x.sqrt().reciprocal(),
    log2=lambda x: x.log() / math.log(2),
    log10=lambda x: x.log() / math.log(10),
    exp2=lambda x: 2.0**x,
    erfc=lambda x: 1 - x.erf(),
    frac=lambda x: x - x.trunc(),
    sgn=torch.sign,
    isnan=lambda x: x != x,
    isinf=lambda x: x.abs() == math.inf,
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
    allclose=lambda *given, **how: torch.isclose(*given, **how).all().item(),
    is_nonzero=lambda x: x.bool().item(),
    equal=lambda x, y: x.shape == y.shape and (x == y).all().item(),
    # The runtime's sigmoid is exact only to 1e-7, which the logarithm of a small one would show.
    sigmoid=lambda x: (1 + (-x).exp()).reciprocal(),
    silu=lambda x: x / (1 + (-x).exp()),
    mish=lambda x: x * F.softplus(x).tanh(),
    log_sigmoid=lambda x: -F.softplus(-x),
    hardsigmoid=lambda x: (x / 6 + 0.5).clamp(0, 1),
    hardswish=lambda x: x * (x / 6 + 0.5).clamp(0, 1),
    celu=lambda x, alpha=1.0: torch.where(x > 0, x, alpha * (x / alpha).expm1()),
    _prelu_kernel=lambda x, slope: torch.where(x > 0, x, x * slope),
    glu=lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    logaddexp=lambda x, y: torch.stack(torch.broadcast_tensors(x, y)).logsumexp(0),
    lerp=lambda x, y, weight: x + weight * (y - x),
    addcmul=lambda x, y, z, value=1: x + value * y * z,
    addcdiv=lambda x, y, z, value=1: x + value * y / z,
    stack=lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    unbind=lambda x, dim=0: [x.select(dim, at) for at in range(x.shape[dim])],
    _weight_norm=lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)),
    _linalg_check_errors=lambda info, name, **_: require(info == 0, f"{name} failed"),
)


def require(condition: Tensor, message: str) -> None:
    torch._assert_async(condition.all(), message)


def _real(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


@rewrite("log1p")
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-8, x, (x.double() + 1).log().to(_real(x)))


@rewrite("expm1")
def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-8, x, (x.double().exp() - 1).to(_real(x)))


@rewrite("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta != 1:
        return _softplus(x * beta, 1, threshold) / beta
    return torch.where(x > threshold, x, x.exp().log1p())


@rewrite("gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


@rewrite("xlogy")
def _xlogy(x: Any, y: Any) -> Tensor:
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    return torch.where((x == 0) & (y == y), 0, x * y.log())


@rewrite("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.where(y == 0, 0, (y / torch.where(x == 0, 0, x)).atan())
    return torch.where(x < 0, torch.where(y < 0, angle - math.pi, angle + math.pi), angle)


@rewrite("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    largest = torch.finfo(x.dtype).max
    y = x.masked_fill(x == math.inf, largest if posinf is None else posinf)
    y = y.masked_fill(x == -math.inf, -largest if neginf is None else neginf)
    return y.masked_fill(x != x, nan or 0)


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    require(~(x < 0), "lgamma and digamma are compiled for arguments of 0 or more")
    return x.double() + _SHIFT, x.double().unsqueeze(-1) + torch.arange(_SHIFT)


@rewrite("lgamma")
def _lgamma(x: Tensor) -> Tensor:
    z, factors = _shifted(x)
    w = (z * z).reciprocal()
    series = (1 / 12 + w * (-1 / 360 + w * (1 / 1260 - w / 1680))) / z + math.log(math.tau) / 2
    return ((z - 0.5) * z.log() - z + series - factors.log().sum(-1)).to(_real(x))


@rewrite("digamma")
def _digamma(x: Tensor) -> Tensor:
    z, factors = _shifted(x)
    w = (z * z).reciprocal()
    series = 0.5 / z + w * (1 / 12 + w * (-1 / 120 + w * (1 / 252 - w / 240)))
    return (z.log() - series - factors.reciprocal().sum(-1)).to(_real(x))


@rewrite("binary_cross_entropy_with_logits")
def _logit_loss(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = 1
) -> Tensor:
    surprise = _softplus(-x) if positive is None else _softplus(-x) * (1 + (positive - 1) * target)
    loss = (1 - target) * x + surprise
    loss = loss if weight is None else loss * weight
    return (torch.clone, torch.mean, torch.sum)[reduction](loss)


@rewrite("addmm baddbmm addmv")
def _addmm(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.add(bias * beta, x @ y, alpha=alpha) if beta else x @ y * alpha


@rewrite("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - at) for at in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@rewrite("tensor_split")
def _tensor_split(x: Tensor, places: Any, dim: int = 0) -> Any:
    """Torch's own reads the memory of `places` directly."""
    if not isinstance(places, Tensor):
        return NotImplemented
    return x.tensor_split([int(each) for each in places] if places.ndim else int(places), dim)


@rewrite("one_hot")
def _one_hot(x: Tensor, classes: int = -1) -> Tensor:
    classes = int(x.max()) + 1 if classes < 0 else classes
    require((x >= 0) & (x < classes), f"one_hot expected classes from 0 to {classes - 1}")
    return (x.unsqueeze(-1) == torch.arange(classes)).long()


@rewrite("diag_embed")
def _diag_embed(x: Tensor, offset: int = 0, one: int = -2, other: int = -1) -> Any:
    if offset:
        return NotImplemented
    diagonal = torch.eye(x.shape[-1], dtype=torch.bool)
    return torch.where(diagonal, x.unsqueeze(-1), x.new_zeros(())).movedim((-2, -1), (one, other))


@rewrite("index index_put")
def _index(x: Tensor, indices: list[Tensor | None], *update: Any) -> Any:
    """Only those with a mask; the others are operators."""
    if not any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices):
        return NotImplemented
    *skipped, mask = indices
    if mask is not None and update and all(index is None for index in skipped):
        values, rest = update[0], x.ndim - len(skipped) - mask.ndim
        if math.prod(values.shape[: max(0, values.ndim - rest)]) == 1:
            values = values.reshape(values.shape[max(0, values.ndim - rest) :])
            mask = mask.bool().reshape(mask.shape + (1,) * rest)
            return torch.where(mask, x + values if any(update[1:]) else values, x)
    places: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        places += torch.nonzero(index).unbind(1) if is_mask else [index]  # type: ignore[arg-type]
    return (torch.ops.aten.index_put if update else torch.ops.aten.index)(x, places, *update)


@rewrite("var")
def _var(x: Tensor, dim: Any = None, *legacy: Any, correction: Any = None, **keep: Any) -> Any:
    if legacy or isinstance(dim, bool):
        return NotImplemented
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, **keep)
    return squares / max(
        0, x.numel() // squares.numel() - (1 if correction is None else correction)
    )


def _with_mean(spread: Tensor, x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    return spread, x.mean(None if isinstance(dim, bool) else dim).view_as(spread)


@rewrite("prims.convert_element_type.default")
def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


@rewrite("std")
def _std(*arguments: Any, **keywords: Any) -> Any:
    return NotImplemented if (var := _var(*arguments, **keywords)) is NotImplemented else var.sqrt()


@rewrite("linalg_vector_norm norm")
def _norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **how: Any) -> Tensor:
    x, order = x.abs().to(how.get("dtype") or x.dtype), 2 if order is None else order
    if math.isinf(order):
        return (x.amax if order > 0 else x.amin)(dim or (), keepdim)
    if not order:
        return (x != 0).sum(dim, keepdim, dtype=x.dtype)
    return (x**order).sum(dim, keepdim) ** (1 / order)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (x.ndim - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@rewrite("batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *how: Any) -> Tensor:
    training, _momentum, eps, _cudnn = how
    if training and mean is not None:
        raise CompileError("batch_norm in training mode, which changes its running statistics")
    if training:
        axes = [0, *range(2, x.ndim)]
        mean, var = x.mean(axes), x.var(axes, correction=0)
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return _scaled(_scaled(x, None, -mean), scale, bias)


@rewrite("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    normal = torch.layer_norm(grouped, grouped.shape[2:], eps=eps)
    return _scaled(normal.view(x.shape), weight, bias)


@rewrite("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return torch.dropout(scores.softmax(-1), dropout, True) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    weights = scores.softmax(-1).masked_fill(scores.amax(-1, True) == -math.inf, 0)
    return torch.dropout(weights, dropout, True) @ value


def _recurrent(cell: Any, x: Tensor, state: Any, weights: list[Tensor], *how: Any) -> Any:
    if not isinstance(weights[0], Tensor) or len(weights) % (4 if how[0] else 2):
        return NotImplemented  # packed sequences and projections
    has_bias, layers, dropout, training, both_ways, batch_first = how
    each, ways, is_pair = 4 if has_bias else 2, 1 + both_ways, not isinstance(state, Tensor)
    if len(weights) != each * ways * layers:
        return NotImplemented
    steps, finals = list(x.unbind(int(batch_first))), []
    for layer in range(layers):
        passes = []
        for at in range(layer * ways, (layer + 1) * ways):
            direction, outputs = -1 if at % ways else 1, []
            hidden = [part[at] for part in state] if is_pair else state[at]
            for step in steps[::direction]:
                step = torch.dropout(step, dropout, training) if layer else step
                hidden = cell(step, hidden, *weights[at * each : (at + 1) * each])
                outputs.append(hidden[0] if is_pair else hidden)
            passes.append(outputs[::direction])
            finals.append(hidden if is_pair else [hidden])
        steps = [torch.cat(parts, 1) for parts in zip(*passes, strict=True)]
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*finals, strict=True))


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    REWRITES[_name] = partial(_recurrent, getattr(torch, f"{_name}_cell"))


@rewrite("linalg_cholesky_ex")
def _cholesky(x: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    rest, columns, failed = x.mT if upper else x, [], x.new_zeros(x.shape[:-2], dtype=torch.int32)
    for at in range(x.shape[-1]):
        pivot = rest[..., at, at]
        failed = failed.masked_fill((failed == 0) & ~(pivot > 0), at + 1)
        columns.append(rest[..., at] / pivot.sqrt().unsqueeze(-1))
        rest = rest - columns[-1].unsqueeze(-1) * columns[-1].unsqueeze(-2)
    if check_errors:
        require(failed == 0, "cholesky expected a positive-definite matrix")
    lower = torch.stack(columns, -1).tril()
    return lower.mT if upper else lower, failed


@rewrite("linalg_solve_triangular")
def _solve_triangular(
    matrix: Tensor, rest: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(matrix.mT, rest.mT, not upper, True, unitriangular).mT
    rows, direction = [], -1 if upper else 1
    for at in range(matrix.shape[-1])[::direction]:
        rows.append(rest[..., at, :] / (1 if unitriangular else matrix[..., at, at, None]))
        rest = rest - matrix[..., at, None] * rows[-1].unsqueeze(-2)
    return torch.stack(torch.broadcast_tensors(*rows[::direction]), -2)
