"""`Normalizer` as a module, whose statistics travel with the weights."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollout._data.moments import Moments, deviation, names, scaled
from rollout._data.normalizer import BaseNormalizer, Leaf
from rollout._tree import Tree


class Normalizer(BaseNormalizer, nn.Module):
    """`rollout.Normalizer` with buffers. They change only in `update`, whatever the mode."""

    def __init__(
        self,
        space: spaces.Space[Any],
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        skip: Iterable[Any] = (),
    ) -> None:
        super().__init__()
        for name, array in self._configure(space, clip, epsilon, skip).items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, obs: Tree) -> Tree:
        """The normalised observations: tensors for tensors, and arrays for arrays."""
        if not _is_recording():
            self._count_call()
        return self._normalized(obs)

    def _normalized_leaf(self, leaf: Leaf, values: Any) -> Any:
        if not isinstance(values, Tensor):
            return super()._normalized_leaf(leaf, values)
        if not torch.jit.is_tracing():
            leaf.check(values)
        mean, var = [self._buffer(name) for name in names(leaf.prefix)[1:]]
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        std = deviation(var, self.epsilon).to(dtype)
        result = scaled(values.to(dtype) - mean.to(dtype), std, self.clip)
        return result.to(values.dtype) if values.is_floating_point() else result

    def _moments(self, leaf: Leaf) -> Moments:
        return Moments(*[self._buffer(name).numpy(force=True) for name in names(leaf.prefix)])

    def _store(self, statistics: dict[str, np.ndarray]) -> None:
        for name, array in statistics.items():
            self._buffer(name).copy_(torch.from_numpy(array))

    def _buffer(self, name: str) -> Tensor:
        return getattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The statistics follow the device but not the dtype: `half()` would ruin them."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, recurse)


def _is_recording() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
