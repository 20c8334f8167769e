"""Converts between arrays and tensors."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rollout._collect.act import Act
from rollout._data.batch import Table
from rollout._data.episodes import Episodes
from rollout._data.snapshots import mapping_maker
from rollout._data.transitions import Rollout
from rollout._tree import Ragged, Tree

_CPU = torch.device("cpu")


def to_tensors(
    tree: Tree, device: torch.device | str = _CPU, dtype: torch.dtype | None = None
) -> Tree:
    """The same nesting with tensors on `device`, floating ones as `dtype` if that is given.

    On the CPU they share the arrays' memory where they can. Text and objects stay arrays.

    Raises:
        TypeError: It is given a `Rollout` or another table, in place of its columns.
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


def copied_to_numpy(tree: Tree) -> Tree:
    return _map(np.copy, np.ndarray, to_numpy(tree), False)


def to_host(result: Any) -> Any:
    """What a module returned, as a policy returns it."""
    if not isinstance(result, Act):
        return to_numpy(result)
    state = None if result.state is None else _to_host(result.state, True)
    action, extras = to_numpy((result.action, result.extras))
    return Act(action, extras, state)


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
    if isinstance(tree, Rollout | Table | Episodes):
        advice = "such as (data.obs, data.action), or call to_tensordict"
        raise TypeError(f"expected arrays, found a {type(tree).__name__}: pass columns, {advice}")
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
