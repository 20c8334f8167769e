"""Traces a module's calls, and refuses those that a graph would not repeat."""

import pickle
import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout._tree import Tree
from rollout.onnx.graph import Graph, Value
from rollout.onnx.trees import Path, flatten, path_text, replaced
from rollout.torch.errors import CompileError
from rollout.torch.policy import Inputs, Policy
from rollout.torch.tracing.code import Code
from rollout.torch.tracing.exits import Exits
from rollout.torch.tracing.nodes import distinct
from rollout.torch.tracing.reads import Reads, describe
from rollout.torch.tracing.recorder import Recorder, place

_ATTEMPTS = 6  # code that is new, caches that fill, and changes by other threads each take one
_SEEDING = frozenset({"manual_seed", "set_rng_state"})


class Trace(NamedTuple):
    graph: Graph  # its outputs are those of `outputs`, then those of the recorder's guards
    outputs: dict[Path, Value]
    result: Tree  # of tensors
    recorder: Recorder
    weights: list[Tensor]  # by the numbers among the recorder's sources

    def constants(self) -> list[bytes]:
        return [leaf.array.tobytes() for leaf in self.graph.leaves if leaf.array is not None]


class _Number(Tensor):
    """Stands in for a number that changes. What would treat it as an object fails."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


class _Unusable:
    """Stands in for an input that a graph cannot take. The module may leave it alone."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise CompileError(f"a use of {path_text(self._path)}, which is ragged, text or objects")

    __getattr__ = __getitem__ = __len__ = __iter__ = __eq__ = __str__ = __array__ = _refuse


class Tracer:
    """Keeps what it has learnt about one module.

    Attributes:
        facts: All that its traces took as given. It is a new object whenever that has changed.
        weights: The tensors that its traces are fed, in the order of their numbers.
        changed: The name of what last changed the `facts`.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._module = policy, policy.module
        self._code = Code({"training"} if policy._eval_mode else ())
        self._fed: set[Path] = set()  # numbers that have changed, and so are fed as weights
        self._fixed: set[Path] = set()  # those that the module cannot take as tensors
        self.reads = Reads(self._module, self._code)
        self.facts: dict[Path, Any] = {}
        self.changed = "the module"
        self._verified: Any = None
        self.refresh()

    def refresh(self) -> None:
        """Look at the module anew."""
        before, self.reads = self.reads, Reads(self._module, self._code)
        numbers = self.reads.numbers
        self._fed |= {
            path
            for path in (numbers.keys() & before.numbers.keys()) - self._fixed
            if before.facts[path] != self.reads.facts[path]
        }
        self._stand_ins = {
            path: _stand_in(table[key])
            for path, (table, key) in numbers.items()
            if path in self._fed
        }
        self.weights = self.reads.tensors | self._stand_ins
        facts = self.reads.facts | {path: x.dtype for path, x in self._stand_ins.items()}
        facts["order",] = tuple(self.weights)  # equal dicts need not have the same
        if facts != self.facts:
            self.changed = _difference(self.facts, facts)
            self.facts = facts

    def feed_numbers(self) -> bool:
        """Follow the numbers that are fed. True if nothing else has changed."""
        for path, stand_in in self._stand_ins.items():
            table, key = self.reads.numbers[path]
            number, (kind, _) = table.get(key), self.reads.facts[path]
            if type(number) is kind and abs(number) < 2**63:  # type: ignore[arg-type]
                stand_in.numpy()[...] = number
                self.reads.watch.accept(table, key, number)
        return self.reads.watch.holds()

    def trace(self, inputs: Inputs) -> tuple[Trace, Tree]:
        """Also returns the first run's result, if the module has since changed its answer.

        The generators are left as they were.
        """
        try:
            return self._policy._in_modes(lambda: self._settled(inputs))
        except CompileError as error:
            where = place(reversed(list(traceback.walk_tb(error.__traceback__))[1:]))
            error.args = (f"cannot compile {error}{where}",)
            raise

    def _settled(self, inputs: Inputs) -> tuple[Trace, Tree]:
        """Run until a run changes nothing and, for new facts, a second one agrees with it."""
        first = previous = None
        for _ in range(_ATTEMPTS):
            reads, facts, known = self.reads, self.facts, len(self._code.seen)
            states = _states(reads)
            trace = self._run(inputs, {})
            first = first or trace
            if len(self._code.seen) > known or not reads.watch.holds():
                self.refresh()
                changed, previous = _mutation(reads, self.reads), None
                advice = "keep what changes in `Act.state` or `extras`"
                problem = f"a module that changes {changed} in its call; {advice}"
            elif reads.has_clock:
                raise CompileError("a use of the module time or datetime")
            elif seeding := _SEEDING & self._code.users_names:
                raise CompileError(f"{min(seeding)}() in the call; seed before collecting")
            elif drawn := [path for path, state in _states(reads).items() if state != states[path]]:
                problem = f"a draw from {describe(drawn[0])}; use torch.rand and the like"
            elif self._verified is facts or (previous and _same_graph(previous, trace)):
                self._check_sources(trace)
                earlier = None if _same_result(first, trace, 0) else first.result
                trace = self._with_stand_ins(trace, inputs)
                self._verified = self.facts
                return trace, earlier
            else:
                problem = "a call that differs each time, as with an iterator"
                previous = trace
        raise CompileError(problem)

    def _with_stand_ins(self, plain: Trace, inputs: Inputs) -> Trace:
        """The trace that is fed the numbers that change, if it does what the plain one does."""
        while stand_ins := self._stand_ins:
            if trace := self._try(stand_ins, plain, inputs):
                return trace
            failing = {p for p, x in stand_ins.items() if not self._try({p: x}, plain, inputs)}
            self._fixed |= failing or stand_ins.keys()
            self._fed -= self._fixed
            self.refresh()
        return plain

    def _try(self, stand_ins: dict[Path, Tensor], plain: Trace, inputs: Inputs) -> Trace | None:
        with suppress(Exception):  # the plain run has shown that only the stand-ins can be at fault
            trace = self._run(inputs, stand_ins)
            self._check_sources(trace)
            if _same_result(plain, trace, 1e-4) and self.reads.watch.holds():
                return trace
        return None

    def _check_sources(self, trace: Trace) -> None:
        for leaf, source in trace.recorder.sources.items():
            if source is None:
                found = f"a tensor of shape {leaf.shape} that the module does not hold"
                raise CompileError(f"{found}; make it a buffer")

    def _run(self, inputs: Inputs, stand_ins: dict[Path, Tensor]) -> Trace:
        inputs = replaced(self._policy._tensors(inputs), _private)
        tensors = {path: x for path, x in flatten(inputs).items() if isinstance(x, Tensor)}
        recorder = Recorder(tensors, {id(x): at for at, x in enumerate(self.weights.values())})
        try:
            with self._swapped(stand_ins):
                result = self._run_recorded(inputs, recorder)
        finally:
            recorder.rewind()
        outputs = {}
        for path, leaf in flatten(result, ("result",)).items():
            if isinstance(leaf, Tensor):
                outputs[path] = recorder.value(leaf)
            elif not isinstance(leaf, np.ndarray | list):
                raise CompileError(f"a {type(leaf).__name__} in {path_text(path)}")
        values = [*outputs.values(), *(guard.holds for guard in recorder.guards)]
        graph = Graph(distinct(values))
        outputs = dict(zip(outputs, graph.outputs, strict=False))
        return Trace(graph, outputs, result, recorder, list(self.weights.values()))

    def _run_recorded(self, inputs: Inputs, recorder: Recorder) -> Tree:
        tracing = sys.gettrace()
        with Exits() as exits, recorder:
            sys.settrace(self._code.listener())
            try:
                result = self._policy._forward(inputs)
            finally:
                sys.settrace(tracing)
        if refusal := recorder.refusal or exits.refusal:
            raise refusal
        return result

    @contextmanager
    def _swapped(self, stand_ins: dict[Path, Tensor]) -> Iterator[None]:
        slots = [(*self.reads.numbers[path], tensor) for path, tensor in stand_ins.items()]
        numbers = [table[key] for table, key, _ in slots]
        try:
            for table, key, tensor in slots:
                table[key] = tensor
            yield
        finally:
            for (table, key, tensor), number in zip(slots, numbers, strict=True):
                if table.get(key) is tensor:  # or another thread has assigned to it
                    table[key] = number


def _private(path: Path, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone(memory_format=torch.contiguous_format)  # the module may write to it
    return leaf if isinstance(leaf, Enum) else _Unusable(path)


def _stand_in(number: Any) -> Tensor:
    dtype = torch.int64 if isinstance(number, int | np.integer) else torch.get_default_dtype()
    return torch.tensor(number, dtype=dtype).as_subclass(_Number)


def _states(reads: Reads) -> dict[Path, Any]:
    return {
        path: each.getstate() if isinstance(each, random.Random) else pickle.dumps(each)
        for path, each in reads.generators.items()
        if not isinstance(each, random.SystemRandom)
    }


def _difference(before: dict[Path, Any], after: dict[Path, Any]) -> str:
    paths = (path for path in after | before if before.get(path) != after.get(path))
    return describe(next(paths, ("an attribute",)))


def _mutation(before: Reads, after: Reads) -> str:
    def facts(reads: Reads) -> dict[Path, Any]:
        return reads.facts | {path: id(tensor) for path, tensor in reads.tensors.items()}

    return _difference(facts(before), facts(after))


def _same_graph(one: Trace, other: Trace) -> bool:
    same = one.graph.key == other.graph.key and one.constants() == other.constants()
    return same and _same_result(one, other, 0, tensors=False)


def _same_result(one: Trace, other: Trace, tolerance: float, tensors: bool = True) -> bool:
    ones, others = flatten(one.result), flatten(other.result)
    if one is other or ones.keys() != others.keys():
        return one is other
    for path, leaf in ones.items():
        if not isinstance(leaf, Tensor):
            if not np.array_equal(leaf, others[path]):
                return False
        elif tensors and not (
            (leaf.dtype, leaf.shape) == (others[path].dtype, others[path].shape)
            and leaf.allclose(others[path], tolerance, tolerance, equal_nan=True)
        ):
            return False
    return True
