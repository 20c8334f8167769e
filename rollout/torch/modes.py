"""Eval mode for one thread, as torch has its grad mode for each thread.

Torch keeps one `training` flag in a module for all threads. A copy of the module with other flags
would be bypassed by hooks, closures and compiled code, which hold the original. So importing this
puts a descriptor on `nn.Module`. Outside `EvalMode`, it just reads and writes the module's flag.
"""

import threading
from typing import Any

from torch import nn
from torch.jit import ScriptModule


class _Thread(threading.local):
    def __init__(self) -> None:
        # In `EvalMode`, what was assigned, by the module's id. None for a module built in there.
        self.modes: dict[int, bool | None] | None = None


_thread = _Thread()


class EvalMode:
    """This thread sees every module in eval mode. Its own `train()` calls last until the exit.

    TorchScript reads its flags in C++, so those within `module` change for all threads.
    """

    def __init__(self, module: nn.Module) -> None:
        self._scripted = _scripted_in_training(module)

    def __enter__(self) -> None:
        self._outer, _thread.modes = _thread.modes, {}
        for each in self._scripted:
            each.setattr("training", False)

    def __exit__(self, *_: object) -> None:
        _thread.modes = self._outer
        for each in self._scripted:
            each.setattr("training", True)


def _scripted_in_training(module: nn.Module) -> list[Any]:
    """The C++ modules. This is several times as quick as `modules()`."""
    found = []
    layers: list[Any] = [module]
    for layer in layers:  # the list grows as we go
        if layer is None:
            continue
        layers += layer._modules.values()
        if isinstance(layer, ScriptModule) and getattr(layer, "training", False):
            found.append(layer._c)
    return found


class _Training:
    def __get__(self, module: nn.Module | None, kind: type | None = None) -> bool:
        if module is None or "training" not in module.__dict__:
            raise AttributeError("training")  # then `__getattr__` finds TorchScript's
        modes = _thread.modes
        mode = None if modes is None else modes.get(id(module), False)
        return module.__dict__["training"] if mode is None else mode

    def __set__(self, module: nn.Module, training: bool) -> None:
        modes = _thread.modes
        if modes is not None and "training" not in module.__dict__:
            modes[id(module)] = None
        if modes is None or modes.get(id(module), False) is None:
            module.__dict__["training"] = training
        else:
            modes[id(module)] = training

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__["training"]


nn.Module.training = _Training()  # type: ignore[assignment]
