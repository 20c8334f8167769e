"""A running mean and variance, and scaling by them: the arithmetic of all normalisers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from rollout._codec.fit import cast
from rollout._data.running import add_rows
from rollout.errors import Misfit

_COMPILED = frozenset(map(np.dtype, (np.uint8, np.float32, np.float64)))


class Moments(NamedTuple):
    """In float64, so that a row still counts after billions."""

    rows: Any
    mean: Any
    var: Any

    @classmethod
    def initial(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(np.zeros((), np.int64), np.zeros(shape), np.ones(shape))

    @classmethod
    def loaded(cls, state: Mapping[str, Any], prefix: str, shape: tuple[int, ...]) -> "Moments":
        parts = []
        for name, like in cls.initial(shape).named(prefix).items():
            try:
                parts.append(cast(state[name], like.dtype, like.shape, lenient=True).copy())
            except Misfit as misfit:
                raise misfit.within(f"state[{name!r}]") from None
        return cls(*parts)

    def named(self, prefix: str) -> dict[str, Any]:
        return dict(zip(names(prefix), self, strict=True))

    def including(self, values: np.ndarray, path: str) -> "Moments":
        """With these rows too."""
        dtype = values.dtype if values.dtype in _COMPILED else np.float64
        table = np.ascontiguousarray(values, dtype).reshape(len(values), self.mean.size)
        mean, var = add_rows(table, int(self.rows), self.mean.ravel(), self.var.ravel())
        if not np.isfinite(var).all():
            raise _not_finite(values, path)
        shape = self.mean.shape
        return Moments(
            np.array(int(self.rows) + len(values)), mean.reshape(shape), var.reshape(shape)
        )


def names(prefix: str) -> tuple[str, str, str]:
    """Those of the moments in a state dict."""
    return prefix + "count", prefix + "mean", prefix + "var"


def _not_finite(values: np.ndarray, path: str) -> Misfit:
    worst = np.unravel_index(np.abs(values).argmax(), values.shape)  # a NaN counts as greatest
    problem = f"expected finite numbers of finite variance, found {values[worst]}"
    return Misfit(problem).within(f"{path}{[int(at) for at in worst]}")


def deviation(var: Any, epsilon: float) -> Any:
    return (var + epsilon) ** 0.5


def scaled(values: Any, std: Any, clip: float | None) -> Any:
    """For arrays and tensors alike."""
    values = values / std
    return values if clip is None else values.clip(-clip, clip)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"expected {name} to be a number, found {value!r}")
    if not float(value) > 0:
        raise ValueError(f"expected {name} to be above 0, found {value}")
    return float(value)


def float_type(values: np.ndarray) -> type[np.floating[Any]]:
    """The dtype to scale them in."""
    return np.float64 if values.dtype == np.float64 else np.float32
