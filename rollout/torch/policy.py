"""Calls a module on a batch, and converts between arrays and tensors."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from rollout._codec.portable import PortableState
from rollout._collect.policy_runner import Act
from rollout._data.batch import Batch, InfoKeys, key_defaults
from rollout._data.snapshots import mapping_maker
from rollout._pool.arguments import count
from rollout._tree import Ragged, Tree
from rollout.torch.modes import EvalMode

_CPU = torch.device("cpu")
_NO_WEIGHT = torch.empty(0)


class Policy:
    """Calls `module(obs)` on tensors, in inference and eval mode, and returns its result as arrays.

    The module returns actions or an `Act`. Once it has returned a state, it gets that back as the
    keyword `state`. Inputs follow the device and floating dtype of its parameters. Other threads
    see no change of mode, so they may train the module meanwhile.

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
        info_keys: InfoKeys = (),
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
        self._eval_mode = eval_mode

    def __call__(self, batch: Batch) -> Any:
        threads = torch.get_num_threads()
        try:
            if threads != self._threads:
                torch.set_num_threads(self._threads)
            with EvalMode() if self._eval_mode else nullcontext(), torch.inference_mode():
                return self._act(batch)
        finally:
            if threads != self._threads:
                torch.set_num_threads(threads)

    def __getstate__(self) -> dict[str, Any]:
        return PortableState(vars(self))

    def get_weights(self) -> dict[str, Any]:
        """A copy of the module's state dict as arrays, which load on a machine without a GPU."""
        return _map(np.copy, np.ndarray, to_numpy(self.module.state_dict()), False)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Load what `get_weights` returned, or a state dict. Torch raises if it does not fit."""
        self.module.load_state_dict(to_tensors(weights))

    def _act(self, batch: Batch) -> Any:
        device, dtype = _placement(self.module)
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
            state = None if result.state is None else _to_host(result.state, True)
            action, extras = to_numpy((result.action, result.extras))
            return Act(action, extras, state)
        return to_numpy(result)


def _placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Asked at each call, since moving or loading a module can replace its tensors."""
    weight = _first_float(module, "_parameters")
    if weight is None:
        weight = _first_float(module, "_buffers")
    if weight is not None:
        return weight.device, weight.dtype
    other = next(chain(module.parameters(), module.buffers()), _NO_WEIGHT)
    return other.device, torch.get_default_dtype()


def _first_float(module: Any, table: str) -> torch.Tensor | None:
    """Several times as quick as `parameters()`, which a small network would notice."""
    for weight in getattr(module, table).values():
        if weight is not None and weight.is_floating_point():
            return weight
    for layer in module._modules.values():
        if layer is not None and (weight := _first_float(layer, table)) is not None:
            return weight
    return None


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
        # CUDA has read unpinned memory by the time that this returns, so the array may change.
        return tensor.to(target, non_blocking=target.type == "cuda")

    return _map(convert, np.ndarray, tree, True)


def to_numpy(tree: Tree) -> Tree:
    """The same nesting with arrays, which share the memory of CPU tensors where they can.

    A TensorDict cannot hold arrays, so it becomes a dict.
    """
    return _to_host(tree, False)


def _to_host(tree: Tree, keep_tensor_dicts: bool) -> Tree:
    copying: set[torch.device] = set()

    def convert(tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype is torch.bfloat16:  # NumPy has none
            tensor = tensor.float()
        if tensor.is_cuda:
            copying.add(tensor.device)
            # Whatever reads values must come before the copy, which fills the array only later.
            tensor = tensor.detach().resolve_conj().resolve_neg().to(_CPU, non_blocking=True)
        return tensor.numpy(force=True)

    arrays = _map(convert, torch.Tensor, tree, keep_tensor_dicts)
    for device in copying:
        torch.cuda.current_stream(device).synchronize()
    return arrays


def _map(convert: Callable[[Any], Any], kind: type, tree: Tree, keep_tensor_dicts: bool) -> Tree:
    """Convert each leaf of this kind, in containers of the same types."""
    if isinstance(tree, kind):
        return convert(tree)

    def visit(part: Tree) -> Tree:
        return _map(convert, kind, part, keep_tensor_dicts)

    if isinstance(tree, tuple | list):
        return getattr(type(tree), "_make", type(tree))([visit(part) for part in tree])
    if isinstance(tree, Ragged):
        return Ragged(visit(tree.values), visit(tree.offsets))
    if tree is None or not isinstance(tree, dict | Mapping):
        return tree
    is_tensor_dict = hasattr(tree, "batch_dims")
    if is_tensor_dict and keep_tensor_dicts:

        def through_array(tensor: torch.Tensor) -> torch.Tensor:
            return torch.as_tensor(convert(tensor if kind is torch.Tensor else to_numpy(tensor)))

        return tree.apply(through_array, device=None)  # type: ignore[attr-defined]
    parts = {key: visit(part) for key, part in tree.items()}
    if type(tree) is not dict and not is_tensor_dict:
        with suppress(TypeError):  # it cannot be built from its items
            return mapping_maker(tree)(parts)
    return parts
