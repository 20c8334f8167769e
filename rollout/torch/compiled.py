"""Runs a module's traces on ONNX Runtime, and traces again when none of them fits."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout._tree import Tree
from rollout.onnx.graph import Graph, Value
from rollout.onnx.runtime import Binding, Scratch, Session, open_session
from rollout.onnx.trees import Path, builder, flatten
from rollout.torch.errors import CompileError
from rollout.torch.policy import Inputs, Policy
from rollout.torch.tensors import to_host
from rollout.torch.tracing.nodes import distinct
from rollout.torch.tracing.recorder import Noise
from rollout.torch.tracing.tracer import Trace, Tracer

_VERSIONS = 4  # sets of plain values whose plans are kept, as for training and evaluation
_PATHS = 8  # through branches on tensors, for each shape of batch
_SESSIONS = 64
# A module is refused once this many traces have replaced others, with fewer calls than that for
# them to pay off: it would be slower than eager.
_RETRACES, _CALLS = 200, 2000


class Weights:
    """The tensors' own memory as arrays, so that edits in place need no notice."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._arrays: dict[int, np.ndarray] = {}

    def __getitem__(self, number: int) -> np.ndarray:
        if number not in self._arrays:
            self._arrays[number] = self._tensors[number].detach().numpy()
        return self._arrays[number]


class Plan:
    """A trace, bound to arrays for one shape of batch. Its constants are inputs of the session."""

    def __init__(
        self, trace: Trace, session_for: Callable[[Graph], Session], scratch: Scratch
    ) -> None:
        sources, wanted = trace.recorder.sources, trace.graph.outputs
        # An output's array is reshaped for nothing, where a node would take a microsecond.
        graph = Graph(distinct(_before_reshape(value) for value in wanted))
        names = graph.names
        arrays = {
            path: scratch.array(("output", at), value.dtype, value.shape)
            for at, (path, value) in enumerate(trace.outputs.items())
        }
        self._result = builder(
            to_host(trace.result),
            lambda path, leaf: arrays[path].copy if path in arrays else partial(deepcopy, leaf),
            ("result",),
        )
        sizes = [math.prod(guard.shape) for guard in wanted[len(arrays) :]]
        self._holds = bytearray(sum(sizes))
        parts = [*arrays.values(), *np.split(np.frombuffer(self._holds, bool), np.cumsum(sizes))]
        outputs = zip(graph.outputs, parts, strict=False)
        self._binding = Binding(
            session_for(graph), {names[v]: a.reshape(v.shape) for v, a in outputs}
        )
        self._inputs: list[tuple[Path, np.ndarray]] = []
        self._draws: list[Callable[[], Any]] = []
        self._numbers: dict[str, int] = {}
        self._weights: Weights | None = None
        self._strided: list[tuple[np.ndarray, np.ndarray]] = []
        for at, (leaf, source) in enumerate(sources.items()):
            if isinstance(source, int):
                if leaf in names:
                    self._numbers[names[leaf]] = source
                continue
            array = scratch.array(("input", at), leaf.dtype, leaf.shape)
            if isinstance(source, Noise):  # also if it is unused, so that a seed means the same
                with torch.inference_mode(False):
                    fill = getattr(torch.from_numpy(array), source.fill)
                self._draws.append(partial(fill, *source.arguments, generator=source.generator))
            elif leaf in names:
                self._inputs.append((source, array))
            if leaf in names:
                self._binding.feed(names[leaf], array)
        for leaf in graph.leaves:
            if leaf.array is not None:
                self._binding.feed(names[leaf], leaf.array)
        self.failure = ""
        self.branches = [guard.text for guard in trace.recorder.guards if guard.is_branch]
        noise = [source for source in sources.values() if isinstance(source, Noise)]
        self._generators = list({each.generator for each in noise if self.branches})

    def run(self, inputs: dict[Path, Any], weights: Weights) -> Tree:
        """The result, or None if the module would not have gone the way of the trace."""
        if weights is not self._weights:
            self._feed(weights)
        for path, array in self._inputs:
            array[...] = inputs[path]
        for array, weight in self._strided:
            array[...] = weight
        # Otherwise a branch on noise would get a second draw, and be taken too seldom.
        states = [(each, each.get_state()) for each in self._generators] if self._generators else ()
        for draw in self._draws:
            draw()
        try:
            self._binding.run()
            if 0 not in self._holds:
                return self._result()
        except RuntimeError as error:  # such as an index out of range, which torch will put better
            self.failure = str(error)
        for generator, state in states:
            generator.set_state(state)
        return None

    def _feed(self, weights: Weights) -> None:
        self._strided = []
        for name, number in self._numbers.items():
            if not (array := weights[number]).flags.c_contiguous:
                array = array.copy()
                self._strided.append((array, weights[number]))
            self._binding.feed(name, array)
        self._weights = weights


class Compiled:
    """Stands in for the eager calls of a policy."""

    def __init__(self, policy: Policy) -> None:
        check_module(policy.module)
        self.module = policy.module
        self._policy, self._tracer = policy, Tracer(policy)
        self._lock = threading.Lock()  # calls share their arrays
        self._scratch = Scratch()
        self._sessions: dict[Any, Session] = {}
        self._versions: list[tuple[Any, dict[Any, list[Plan]]]] = []
        self._traces = Counter[Any]()  # by the shape of batch
        self._calls = self._retraces = 0
        self._follow()

    def __call__(self, inputs: Inputs) -> Tree:
        if len(inputs) == 1 and type(obs := inputs["obs"]) is np.ndarray:
            arrays: dict[Path, Any] = {("obs",): obs}
            form: Any = obs.shape, obs.dtype
        else:
            arrays = flatten(inputs)
            form = tuple((path, *_form(leaf)) for path, leaf in arrays.items())
        with self._lock:
            self._calls += 1
            if not (self._holds() or self._tracer.feed_numbers()):
                self._tracer.refresh()
                self._follow()
            for plan in self._plans.get(form, ()):
                if (result := plan.run(arrays, self._weights)) is not None:
                    return result
            return self._compile(inputs, arrays, form)

    def _follow(self) -> None:
        """Take the tracer's present view of the module."""
        facts = self._tracer.facts
        version: Any = next((each for each in self._versions if each[0] == facts), (facts, {}))
        others = [each for each in self._versions if each is not version]
        self._versions = [version, *others[: _VERSIONS - 1]]
        self._plans = version[1]
        self._holds = self._tracer.reads.watch.holds
        self._weights = Weights(list(self._tracer.weights.values()))

    def _compile(self, inputs: Inputs, arrays: dict[Path, Any], form: Any) -> Tree:
        reads = self._tracer.reads
        try:
            trace, earlier = self._tracer.trace(inputs)
        finally:
            if self._tracer.reads is not reads:
                self._follow()
        plans = self._plans.setdefault(form, [])
        self._traces[form] += 1
        if self._traces[form] > _VERSIONS:  # a single change costs a trace for every shape
            self._count_retrace(plans)
        plan = Plan(trace, self._session, self._scratch)
        plans[:] = [plan, *plans[: _PATHS - 1]]
        # The runtime rounds differently, so its result is used here too, for seeds to repeat.
        result = plan.run(arrays, self._weights)
        if result is None:  # torch raises now, unless that rounding changed a branch
            result = self._policy._eager(inputs)
            if plan.failure:
                raise CompileError(f"cannot compile an operation of the module: {plan.failure}")
        return result if earlier is None else to_host(earlier)

    def _count_retrace(self, plans: list[Plan]) -> None:
        self._retraces += 1
        if self._retraces < _RETRACES:
            return
        calls, self._calls, self._retraces = self._calls, 0, 0
        if calls >= _CALLS:
            return
        if plans and plans[0].branches:
            advice = "keep it a tensor (make it a buffer), and choose with torch.where"
            problem = f"{plans[0].branches[-1]}: it keeps changing; {advice}"
        else:
            problem = f"{self._tracer.changed}, which keeps changing; make it a buffer"
        raise CompileError(f"cannot compile {problem}")

    def _session(self, graph: Graph) -> Session:
        if graph.key not in self._sessions:
            if len(self._sessions) == _SESSIONS:
                self._sessions.clear()
            self._sessions[graph.key] = checked_session(graph.encode(), self._policy._threads)
        return self._sessions[graph.key]


def check_module(module: nn.Module) -> None:
    for name, layer in module.named_modules(prefix="module"):
        if isinstance(layer, torch.jit.ScriptModule):
            advice = "whose attributes cannot be followed; pass the module that it was made from"
            raise CompileError(f"cannot compile {name}, which is TorchScript, {advice}")
    for name, weight in module.named_parameters(prefix="module"):
        if nn.parameter.is_lazy(weight):
            raise CompileError(f"cannot compile {name}, which is lazy; run the module once first")
        if not weight.is_cpu:
            advice = "graphs run on the CPU, so leave compile off, or collect with a copy there"
            raise CompileError(f"cannot compile {name}, which is on {weight.device}: {advice}")


def checked_session(model: bytes, threads: int = 1) -> Session:
    try:
        return open_session(model, threads, optimize=False)  # it finds nothing without constants
    except Exception as error:  # the runtime's errors have no common base
        problem = "an operation that ONNX Runtime lacks for its dtype"
        raise CompileError(f"cannot compile {problem}: {error}") from None


def _before_reshape(value: Value) -> Value:
    source = value.inputs[0] if value.op == "Reshape" else None
    return source if source and source.shape is not None else value


def _form(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
        return leaf.shape, leaf.dtype
    return (leaf,) if isinstance(leaf, Enum) else ()
