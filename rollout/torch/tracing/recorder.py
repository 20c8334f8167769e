"""Follows the ATen operations of a call as it runs, and builds the ONNX value of each tensor."""

import linecache
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from rollout.onnx.graph import Value, ancestors, constant, fed
from rollout.torch.errors import CompileError
from rollout.torch.tracing import layers, operators, sampling  # noqa: F401  # they fill the tables
from rollout.torch.tracing.code import is_library
from rollout.torch.tracing.nodes import (
    OPERATORS,
    REWRITES,
    Result,
    cast,
    compare,
    node,
    positions,
    put,
    shaped,
)

DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Noise(NamedTuple):
    fill: str  # one of `sampling.NOISE`
    arguments: tuple[Any, ...]
    generator: torch.Generator


class Guard(NamedTuple):
    """The graph is right only where all of `holds` is true."""

    holds: Value
    is_branch: bool  # otherwise, the module raises where it does not hold
    text: str


@dataclass(slots=True)
class _Memory:
    """What a tensor and its views share."""

    value: Value
    is_own: bool  # made during the call, so that it may be written to


@dataclass(slots=True)
class _Slot:
    tensor: Tensor  # kept, so that no other gets its id
    memory: _Memory
    view: Callable[[Value], Value] | None = None  # from the memory's value to the tensor's
    cached: tuple[Value, Value] | None = None

    def read(self) -> Value:
        whole = self.memory.value
        if self.view is None:
            return whole
        if self.cached is None or self.cached[0] is not whole:
            self.cached = whole, self.view(whole)
        return self.cached[1]


class Recorder(TorchDispatchMode):
    """`sources` says what feeds each leaf: an input's path, a weight's number, `Noise` or None.

    None stands for a tensor that is neither among the `weights` nor made during the call.
    """

    def __init__(self, inputs: Mapping[Any, Tensor], weights: Mapping[int, int]) -> None:
        super().__init__()
        self.sources: dict[Value, Any] = {}
        self.guards: list[Guard] = []
        self.refusal: CompileError | None = None  # it stands even if the module catches it
        self.drawn: dict[Value, Tensor] = {}
        self._generators: dict[torch.Generator, Tensor] = {}  # with their states before
        self._weights = weights  # numbers by id
        self._slots: dict[int, _Slot] = {}
        for path, tensor in inputs.items():
            self._slots[id(tensor)] = _Slot(tensor, _Memory(self._leaf(tensor, path), True))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports dynamo, which takes over a second

    def rewind(self) -> None:
        """Put back the noise that the call drew."""
        for generator, state in self._generators.items():
            generator.set_state(state)

    def value(self, tensor: Tensor) -> Value:
        return self._slot(tensor).read()

    def varies(self, value: Value) -> bool:
        """Whether it depends on inputs or noise."""
        return any(isinstance(self.sources.get(each), tuple) for each in ancestors([value]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracing = sys.gettrace()
        sys.settrace(None)  # the code below is not the module's
        try:
            with torch._C.DisableTorchFunction():
                return self._record(op, op.overloadpacket.__name__, args, kwargs or {})
        except CompileError as error:
            self.refusal = error
            raise
        finally:
            sys.settrace(tracing)

    def _record(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace != "aten":
            name = str(op)
        elif name == "lift_fresh" and id(args[0]) not in self._slots:
            self._keep(args[0], self._constant(args[0]))
        elif name == "_local_scalar_dense":
            return self._read_number(args[0])
        elif name == "_assert_async":
            op(*args)
            return self._guard(cast(self.value(args[0]), bool), False, "".join(args[1:]))
        elif name == "copy_":
            self._write(args[0], self._values(args[1]))
            return op(*args, **kwargs)
        elif name == "multinomial":
            valid = sampling.are_probabilities(self.value(args[0]))
            self._guard(valid, False, "multinomial's check of its probabilities")
        elif name in sampling.NOISE:
            return self._draw(name, *args, **kwargs)
        if "out" not in kwargs:
            if name in REWRITES:
                with self:
                    if (result := REWRITES[name](*args, **kwargs)) is not NotImplemented:
                        return result
            if name in OPERATORS and (result := self._lower(op, name, args, kwargs)) is not None:
                return result
        return self._decompose(op, name, args, kwargs)

    def _decompose(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        pure = getattr(torch.ops.aten, name.removesuffix("_"), None)
        with self:
            if torch.Tag.inplace_view in op.tags and name[:-1] in OPERATORS:
                slot = self._slot(pure(*args, **kwargs))  # type: ignore[misc]
            elif "out" in kwargs and pure:
                return kwargs.pop("out").copy_(pure(*args, **kwargs))
            elif torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
                return op._op_dk(_COMPOSITE, *args, **kwargs)  # `decompose` would import sympy
            elif name.endswith("_") and pure and torch.Tag.inplace_view not in op.tags:
                return args[0].copy_(pure(*args, **kwargs))
            else:
                slot = None
        if slot is None:
            return self._fall_back(op, name, args, kwargs)
        self._own(args[0])
        self._slots[id(args[0])] = _Slot(args[0], slot.memory, slot.view)
        return op(*args, **kwargs)

    def _fall_back(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its result if that is constant, or else torch's own rewrite."""
        given = ancestors(map(self.value, tensors_in([args, list(kwargs.values())])))
        is_pure = not (op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)
        if is_pure and not op.is_view and not any(value in self.sources for value in given):
            result = op(*args, **kwargs)
            for tensor in tensors_in([result]):
                self._keep(tensor, self._constant(tensor))
            return result
        if name == "nonzero" or torch.Tag.dynamic_output_shape in op.tags:
            advice = "its shape depends on values, as with x[mask]; use torch.where"
            raise CompileError(f"the operation {name}: {advice}")
        if op in decomposition_table and op.namespace == "aten":
            try:
                with self:
                    result = decomposition_table[op](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            except CompileError:
                pass  # the user knows the outer one
        raise CompileError(f"the operation {name}")

    def _lower(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands, options = self._values(args), {k: self._values(v) for k, v in kwargs.items()}
        result = op(*args, **kwargs)
        tensors = list(tensors_in([result]))
        outs = [_result(tensor, name) for tensor in tensors]

        def lower(*operands: Any) -> list[Value]:
            if isinstance(result, Tensor):
                values = [OPERATORS[name](outs[0], *operands, **options)]
            else:
                values = OPERATORS[name](outs, *operands, **options)
            pairs = zip(values, outs, strict=True)
            return [shaped(cast(value, out.dtype), out.shape) for value, out in pairs]

        try:
            values = lower(*operands)
        except (NotImplementedError, TypeError):  # an overload or option that the table lacks
            return None
        if op.is_view and result is not args[0]:
            parent = self._slot(args[0])
            outer = parent.view or (lambda whole: whole)

            def view(whole: Value) -> Value:
                out = Result(whole.dtype, outs[0].shape)
                part = OPERATORS[name](out, outer(whole), *operands[1:], **options)
                return shaped(part, out.shape)

            cached = parent.memory.value, values[0]
            is_alias = name in ("alias", "detach")
            self._slots[id(result)] = _Slot(
                result, parent.memory, parent.view if is_alias else view, cached
            )
        elif not op.is_view:
            for tensor, value in zip(tensors, values, strict=True):
                self._keep(tensor, value)
        return result

    def _write(self, target: Tensor, source: Value) -> None:
        slot = self._own(target)
        value = OPERATORS["copy"](_result(target, "copy_"), None, source)
        if slot.view is not None:
            whole = slot.memory.value
            value = put(whole, slot.view(positions(whole.shape)), value)
        slot.memory.value = value

    def _draw(self, fill: str, target: Tensor, *arguments: Any, generator: Any = None) -> Tensor:
        noise = Noise(fill, arguments, generator or torch.default_generator)
        self._generators.setdefault(noise.generator, noise.generator.get_state())
        self._write(target, leaf := self._leaf(target, noise))
        self.drawn[leaf] = drawn = torch.empty(target.shape, dtype=target.dtype)
        return target.copy_(getattr(drawn, fill)(*arguments, generator=generator))

    def _read_number(self, tensor: Tensor) -> Any:
        value, number = self.value(tensor), tensor.item()
        frames = _frames()
        if any(frame.f_code.co_name == "_validate_sample" for frame in frames):
            return number  # a quarter of the call's time, to check what was just drawn
        if value.dtype == bool:
            caller = frames[0]
            is_check = caller.f_globals["__name__"] == "torch.distributions.distribution"
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            is_check = is_check or line.lstrip().startswith("assert ")
            text = "a check of a tensor" if is_check else "a branch on a tensor (if or bool())"
            holds = value if number else shaped(node("Not", value), value.shape)
            self._guard(holds, not is_check, text)
        elif self.varies(value):
            raise CompileError("item(), int() or float() of a tensor that depends on the batch")
        else:
            same = compare("Equal", shaped(cast(value, np.float64), value.shape), number)
            self._guard(shaped(same, value.shape), True, "item(), int() or float() of a value")
        return number

    def _guard(self, holds: Value, is_branch: bool, text: str) -> None:
        # The caller looks at every item anyway, so what only reduces them need not run.
        inner: Any = holds
        while inner.op in ("Reshape", "ReduceMin", "Cast"):
            if (inner := inner.inputs[0]).dtype not in (bool, np.uint8):
                break
            if inner.dtype == bool and inner.shape is not None:
                holds = inner
        known = [(guard.holds.op, guard.holds.inputs) for guard in self.guards]
        if holds.op == "Equal" and (holds.op, holds.inputs) in known:
            return
        if any(value in self.sources for value in ancestors([holds])):
            self.guards.append(Guard(holds, is_branch, text + place()))

    def _slot(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            leaf = self._leaf(tensor, self._weights.get(id(tensor)))
            self._slots[id(tensor)] = _Slot(tensor, _Memory(leaf, False))
        return self._slots[id(tensor)]

    def _own(self, tensor: Tensor) -> _Slot:
        if not (slot := self._slot(tensor)).memory.is_own:
            advice = "keep what changes in `Act.state`, or update it between calls"
            problem = "an in-place change of a parameter or buffer, as BatchNorm makes in training"
            raise CompileError(f"{problem}; {advice}")
        return slot

    def _leaf(self, tensor: Tensor, source: Any) -> Value:
        leaf = fed(*_result(tensor, "the module"))
        self.sources[leaf] = source
        return leaf

    def _constant(self, tensor: Tensor) -> Value:
        _result(tensor, "the module")
        return constant(tensor.numpy(force=True))

    def _keep(self, tensor: Tensor, value: Value) -> None:
        self._slots[id(tensor)] = _Slot(tensor, _Memory(value, True))

    def _values(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._values(each) for each in argument]
        return self.value(argument) if isinstance(argument, Tensor) else argument


def place(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the user's code among these frames, or on the stack."""
    for frame, line in ((f, f.f_lineno) for f in _frames()) if frames is None else frames:
        if not is_library(frame.f_globals.get("__name__")):
            file = frame.f_code.co_filename  # without its folder, since exported files quote this
            return f", at {Path(file).name}:{line}: {linecache.getline(file, line).strip()}"
    return ""


def _frames() -> list[FrameType]:
    """Those of the recorded call, from the inside out."""
    frames, frame = [], sys._getframe()
    while frame and frame.f_code.co_name != "_run_recorded":
        if not frame.f_globals.get("__name__", "").startswith((__package__, "torch._")):
            frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def tensors_in(arguments: Iterable[Any]) -> Any:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_in(argument)


def _result(tensor: Tensor, owner: str) -> Result:
    if not tensor.is_cpu:
        raise CompileError(f"a tensor on {tensor.device} in {owner}; graphs run on the CPU")
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        raise CompileError(f"a tensor of {tensor.dtype} and {tensor.layout} in {owner}")
    return Result(DTYPES[tensor.dtype], tuple(tensor.shape))
