"""Pickles that load where torch has other GPUs or none, and that can hold TorchScript."""

import copy
import io
import pickle
import sys
from contextvars import ContextVar
from itertools import chain
from typing import Any

import cloudpickle

from rollout._codec.pickling import Packed, dumps

_may_use_gpus = ContextVar("may_use_gpus", default=True)


class Portable(Packed):
    def __init__(self, value: Any) -> None:
        self._pickled = dumps(value, _Pickler)

    def unpack(self, gpus: bool = True) -> Any:
        """Without `gpus`, everything goes to the CPU, even if this process can see a GPU."""
        token = _may_use_gpus.set(gpus)
        try:
            return pickle.loads(self._pickled)
        finally:
            _may_use_gpus.reset(token)


class PortableState(dict[str, Any]):
    """From `__getstate__`, it makes an object portable under any pickler."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Portable.unpack, (Portable(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is PortableState:  # in line, so that two owners of a module still share it
            return dict, (dict(value),)
        reduced = _reduce_torch(value) if "torch" in sys.modules else None
        return reduced or super().reducer_override(value)


def _reduce_torch(value: Any) -> tuple[Any, ...] | None:
    import torch

    kind, file = type(value), io.BytesIO()
    if issubclass(kind, torch.TypedStorage | torch.UntypedStorage):
        torch.save(value, file, _use_new_zipfile_serialization=False)  # as a storage pickles itself
        return _load_storage, (file.getvalue(),)
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(value, file)
        has_weights = isinstance(value, torch.nn.Module)
        weights = chain(value.parameters(), value.buffers()) if has_weights else ()
        device = next((weight.device for weight in weights), torch.device("cpu"))
        return _load_script, (file.getvalue(), device)
    if kind is torch.Generator:
        state = value.get_state().numpy()
        return _load_generator, (value.device, value.device.type, value.initial_seed(), state)
    if kind is torch.device:
        return _usable_device, (str(value),)
    return None


def _usable_device(name: str) -> Any:
    import torch

    device = torch.device(name)
    if device.type != "cuda":
        return device
    if not (_may_use_gpus.get() and torch.cuda.is_available()):
        return torch.device("cpu")
    return device if (device.index or 0) < torch.cuda.device_count() else torch.device("cuda", 0)


def _load_storage(saved: bytes) -> Any:
    import torch

    def place(storage: Any, name: str) -> Any:
        return torch.serialization.default_restore_location(storage, str(_usable_device(name)))

    return torch.load(io.BytesIO(saved), place, weights_only=False)


def _load_script(saved: bytes, device: Any) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved), device)


def _load_generator(device: Any, saved_on: str, seed: int, state: Any) -> Any:
    import torch

    generator = torch.Generator(device).manual_seed(seed)
    if device.type == saved_on:  # each kind of device has its own algorithm
        generator.set_state(torch.tensor(state))
    return generator
