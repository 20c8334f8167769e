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
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})
_TO_NUMBER = frozenset({"__bool__", "__float__", "__index__", "__int__", "item"})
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
        elif _converts_a_list_of_tensors(name, args, kwargs or {}):
            problem = "a tensor or index that is made from a list of tensors; use torch.stack"
        elif name in _FILLS and len(args) > 1 and isinstance(filler := args[-1], Tensor):
            zero = 0.0 if filler.is_floating_point() else 0 if filler.dtype != torch.bool else False
            return function(*args[:-1], zero, **(kwargs or {})).copy_(filler)  # not its `item()`
        else:
            return function(*args, **(kwargs or {}))
        self.refusal = CompileError(problem)
        raise self.refusal


def _converts_a_list_of_tensors(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _TO_NUMBER:  # as `torch.Tensor([x])` asks for it, with the recorder turned off
        return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if name in _INDEXING:
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
    else:
        parts = [*args, *kwargs.values()] if name in _FROM_DATA else []
    return bool(list(tensors_in(part for part in parts if not isinstance(part, Tensor))))
