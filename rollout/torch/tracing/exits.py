"""Closes the ways out of a tensor that pass no ATen operation, and so no recorder."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout.torch.errors import CompileError
from rollout.torch.tracing.recorder import tensors_in

_EXITS = frozenset(
    {"numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "__reduce_ex__", "__repr__"}
)
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_FILLS = frozenset({"full", "full_like", "new_full"})


class Exits(TorchFunctionMode):
    refusal: CompileError | None = None  # it stands even if the module catches it

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EXITS:
            problem = f"Tensor.{name}(), which takes values out of torch"
        elif name == "__set__" and function.__self__.__name__ == "data":
            problem = "an assignment to a tensor's .data"
        elif name in _FROM_DATA and list(tensors_in(a for a in args if not isinstance(a, Tensor))):
            problem = f"{name}() of a list of tensors; use torch.stack"
        elif name in _FILLS and len(args) > 1 and isinstance(filler := args[-1], Tensor):
            zero = 0.0 if filler.is_floating_point() else 0 if filler.dtype != torch.bool else False
            return function(*args[:-1], zero, **(kwargs or {})).copy_(filler)  # not its `item()`
        else:
            return function(*args, **(kwargs or {}))
        self.refusal = CompileError(problem)
        raise self.refusal
