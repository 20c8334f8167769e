"""Turns an `nn.Module` into a policy; see docs/torch.md."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from rollout.arguments import count
from rollout.batch import Batch, key_defaults
from rollout.player import Act
from rollout.tree import Ragged, Tree, map_leaves

__all__ = ["Policy", "to_numpy", "to_tensors"]

_CPU = torch.device("cpu")


class Policy:
    """Calls `module(obs)` on tensors, in inference and eval mode, and returns its result as arrays.

    The module returns actions or an `Act`. Once it has returned a state, it gets that back as the
    keyword `state`. Inputs follow the device and floating dtype of its parameters.

    Args:
        module: It is not copied, so the policy always has its current weights.
        method: The name of a method to call in place of the module itself.
        info_keys: Keys of each row's info to pass as keywords, or a dict from keys to defaults.
        threads: Torch's CPU threads during a call. More than one compete with the workers.
        eval_mode: With False, dropout and the like are left in the mode they are in.
    """

    def __init__(
        self,
        module: nn.Module,
        method: str = "__call__",
        *,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        threads: int = 1,
        eval_mode: bool = True,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected an nn.Module, found {module!r}")
        if not callable(getattr(module, method, None)):
            raise ValueError(f"expected a method of {type(module).__name__}, found {method!r}")
        self.module = module
        self._method = method
        self._threads = count("threads", threads)
        self._info_keys = key_defaults(info_keys)
        self._layers = list(module.modules()) if eval_mode else []
        # `module.to()` changes a parameter in place, so this one tells where the module is now.
        weights = (w for w in chain(module.parameters(), module.buffers()) if w.is_floating_point())
        self._sample = next(weights, torch.empty(0))

    def __call__(self, batch: Batch) -> Any:
        threads = torch.get_num_threads()
        # Through `vars`, since `eval()` and `train()` take longer than a small network does.
        training = [flags for flags in map(vars, self._layers) if flags.get("training")]
        try:
            for flags in training:
                flags["training"] = False
            if threads != self._threads:
                torch.set_num_threads(self._threads)
            with torch.inference_mode():
                return self._act(batch)
        finally:
            if threads != self._threads:
                torch.set_num_threads(threads)
            for flags in training:
                flags["training"] = True

    def get_weights(self) -> dict[str, Any]:
        """A copy of the module's state dict as arrays, which load on a machine without a GPU."""
        return _map(np.copy, np.ndarray, to_numpy(self.module.state_dict()))

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        self.module.load_state_dict(to_tensors(weights))

    def _act(self, batch: Batch) -> Any:
        device, dtype = self._sample.device, self._sample.dtype
        keywords = {}
        for key, default in self._info_keys.items():
            keywords[key] = to_tensors(batch.infos.column(key, default), device, dtype)
        if batch.state is not None:  # in the dtype that it was returned in, if NumPy has that
            widened = dtype if dtype is torch.bfloat16 else None
            keywords["state"] = to_tensors(batch.state, device, widened)
        result = getattr(self.module, self._method)(
            to_tensors(batch.obs, device, dtype), **keywords
        )
        if isinstance(result, Act):
            return Act(*to_numpy((result.action, result.extras, result.state)))
        return to_numpy(result)


def to_tensors(
    tree: Tree, device: torch.device | str = _CPU, dtype: torch.dtype | None = None
) -> Tree:
    """The same nesting with tensors on `device`, floating ones as `dtype` if that is given.

    On the CPU they share the arrays' memory where they can. Text and objects stay arrays.
    """
    target = device if isinstance(device, torch.device) else torch.device(device)

    def convert(array: np.ndarray) -> Any:
        if array.dtype.kind not in "biufc":
            return array
        flags = array.flags
        if not (flags.writeable and flags.c_contiguous) or min(array.strides, default=0) < 0:
            array = array.copy()  # torch has neither read-only tensors nor negative strides
        tensor = torch.from_numpy(array)
        if dtype is not None and tensor.dtype is not dtype and tensor.is_floating_point():
            tensor = tensor.to(dtype)
        if target == _CPU:
            return tensor
        if target.type != "cuda":
            return tensor.to(target)
        # Torch caches pinned blocks, and reuses one only when the copy out of it has finished.
        return tensor.pin_memory().to(target, non_blocking=True)

    return _map(convert, np.ndarray, tree)


def to_numpy(tree: Tree) -> Tree:
    """The same nesting with arrays, which share the memory of CPU tensors where they can."""
    copying: set[torch.device] = set()

    def convert(tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype is torch.bfloat16:  # NumPy has none
            tensor = tensor.float()
        if tensor.is_cuda:
            copying.add(tensor.device)
            # Whatever reads values must come before the copy, which fills the array only later.
            tensor = tensor.detach().resolve_conj().resolve_neg().to(_CPU, non_blocking=True)
        return tensor.numpy(force=True)

    arrays = _map(convert, torch.Tensor, tree)
    for device in copying:
        torch.cuda.current_stream(device).synchronize()
    return arrays


def _map(convert: Callable[[Any], Any], kind: type, tree: Tree) -> Tree:
    """Convert each leaf of this kind, also the values and offsets of a `Ragged`."""
    if isinstance(tree, kind):
        return convert(tree)

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return convert(leaf)
        if isinstance(leaf, Ragged):
            return Ragged(_map(convert, kind, leaf.values), _map(convert, kind, leaf.offsets))
        if isinstance(leaf, list):
            return [_map(convert, kind, item) for item in leaf]
        return leaf

    return map_leaves(visit, tree)
