"""Calls a module on a batch."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rollout._codec.portable import PortableState
from rollout._data.batch import Batch, InfoKeys, key_defaults
from rollout._pool.arguments import count
from rollout._tree import Tree
from rollout.torch import keyed_modules
from rollout.torch.modes import EvalMode
from rollout.torch.tensors import copied_to_numpy, to_host, to_tensors

if TYPE_CHECKING:
    from rollout.torch.compiled import Compiled

T = TypeVar("T")
# By what it is: "obs", and where there is any, "state", "infos", "first" and "interaction".
Inputs = dict[str, Tree]

_NO_WEIGHT = torch.empty(0)


class Policy:
    """Calls `module(obs)` on tensors, in inference and eval mode, and returns its result as arrays.

    The module returns actions or an `Act`. Once it has returned a state, it gets that back as the
    keyword `state`. Inputs follow the device and floating dtype of its parameters. Other threads
    see no change of mode, except in TorchScript, so they may train the module meanwhile. A
    `TensorDictModule` is called as TorchRL's collectors call it.

    Integers keep their dtype, and text and objects stay arrays. bfloat16 results are stored as
    float32. Run a lazy module once first, since autograd cannot use tensors made in inference mode.
    A pickled policy has its own copy of the module, which loads on the CPU where there is no GPU.

    Args:
        module: It is not copied, so the policy always has its current weights.
        method: The name of a method to call in place of the module itself.
        info_keys: Keys of each row's info to pass as keywords, or a dict from keys to defaults.
        threads: Torch's CPU threads during a call. Raise it only for a large network, and lower
            `num_workers` by as much.
        eval_mode: With False, dropout and the like are left in the mode they are in.
        compile: Run the module on ONNX Runtime, with the same meaning; see docs/torch.md.
    """

    _compile = False
    _compiled: "Compiled | None" = None

    def __init__(
        self,
        module: nn.Module,
        method: str = "__call__",
        *,
        info_keys: InfoKeys = (),
        threads: int = 1,
        eval_mode: bool = True,
        compile: bool = False,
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
        self._compile = compile
        self._info_rows: dict[str, np.ndarray] = {}  # of the last call, for `export`
        if compile:
            from rollout.torch.compiled import check_module  # the extra may be missing

            check_module(module)

    def __call__(self, batch: Batch) -> Any:
        inputs = self._inputs(batch)
        if not self._compile:
            return self._eager(inputs)
        if self._compiled is None or self._compiled.module is not self.module:
            from rollout.torch.compiled import Compiled

            self._compiled = Compiled(self)
        return self._compiled(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return PortableState(vars(self), _compiled=None)

    def get_weights(self) -> dict[str, Any]:
        """A copy of the module's state dict as arrays, which load on a machine without a GPU."""
        return copied_to_numpy(self.module.state_dict())

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Load what `get_weights` returned, or a state dict. Torch raises if it does not fit."""
        self.module.load_state_dict(to_tensors(weights))

    def _inputs(self, batch: Batch) -> Inputs:
        inputs = {"obs": batch.obs}
        if self._info_keys:
            columns = {key: batch.infos.column(key, fill) for key, fill in self._info_keys.items()}
            inputs["infos"] = self._info_rows = columns
        if batch.state is not None:
            inputs["state"] = batch.state
        if keyed_modules.is_keyed(self.module):
            inputs |= keyed_modules.context(self.module, lambda: batch.first)
        return inputs

    def _eager(self, inputs: Inputs) -> Any:
        return self._in_modes(lambda: to_host(self._forward(self._tensors(inputs))))

    def _in_modes(self, function: Callable[[], T]) -> T:
        mode = EvalMode(self.module) if self._eval_mode else nullcontext()
        threads = torch.get_num_threads()
        try:
            if threads != self._threads:
                torch.set_num_threads(self._threads)
            with mode, torch.inference_mode():
                return function()
        finally:
            if threads != self._threads:
                torch.set_num_threads(threads)

    def _tensors(self, inputs: Inputs) -> Inputs:
        device, dtype = _placement(self.module)
        # A state comes back in the dtype that it was returned in, if NumPy has that.
        widened = dtype if dtype is torch.bfloat16 else None
        return {
            name: to_tensors(part, device, widened if name == "state" else dtype)
            for name, part in inputs.items()
        }

    def _forward(self, inputs: Inputs) -> Any:
        method = getattr(self.module, self._method)
        if "interaction" in inputs:
            return keyed_modules.call(self.module, method, inputs)
        state = {"state": inputs["state"]} if "state" in inputs else {}
        return method(inputs["obs"], **inputs.get("infos", {}), **state)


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


def export(
    policy: Policy | nn.Module,
    path: str | os.PathLike[str],
    observation_space: spaces.Space[Any],
    *,
    infos: Mapping[str, Any] | None = None,
) -> None:
    """Write the policy, with its present weights and attributes, for `rollout.onnx.Policy`.

    One graph serves every batch. So it also refuses branches on observations or noise, and branches
    and loops on the batch size, which it seeks at 1 to 64, 100, 256 and 1,024 rows. A state starts
    from zeros, so the module must do the same when it gets none.

    Noise and `info_keys` are inputs of the file. Its metadata describes each input and output,
    under the key "rollout".

    Args:
        policy: Compiled or not. A module stands for `Policy(module)`.
        observation_space: That of one observation; with roles, that of the policy's role.
        infos: One row's value for each of the `info_keys`, if the policy has not yet acted.

    Raises:
        CompileError: The module does something that a graph cannot. No file is written.
    """
    from rollout.torch.exporting import write

    if not isinstance(observation_space, spaces.Space):
        raise TypeError(f"expected the Gymnasium space of one role, found {observation_space!r}")
    policy = policy if isinstance(policy, Policy) else Policy(policy)
    write(policy, path, observation_space, infos or {})
