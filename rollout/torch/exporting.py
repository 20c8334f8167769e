"""Writes a policy as an ONNX file that takes any number of rows."""

import copy
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollout._codec.spaces import ARRAY_SPACES
from rollout._collect.act import Act
from rollout._data.batch import REQUIRED
from rollout._tree import Tree
from rollout.onnx.graph import Graph, Shape, Value, constant
from rollout.onnx.signature import METADATA_KEY, WEIGHT_PREFIX, Noise, Signature
from rollout.onnx.trees import Path, flatten, path_text, replaced, sequences
from rollout.torch import keyed_modules
from rollout.torch.compiled import check_module, checked_session
from rollout.torch.errors import CompileError
from rollout.torch.policy import Inputs, Policy
from rollout.torch.tensors import to_host
from rollout.torch.tracing.nodes import cast, node
from rollout.torch.tracing.tracer import Trace, Tracer

_ROWS = 67, 71  # the graph is drawn from these, which no layer is likely to share
_CHECKED_ROWS = (*range(1, 65), 100, 256, 1024)
_CHECKED_BYTES = 64 << 20  # of observations in one batch
_SAMPLES = 7
_KINDS = {"uniform_": "uniform", "normal_": "normal", "exponential_": "exponential"}


def write(
    policy: Policy, path: str | os.PathLike[str], space: Any, infos: Mapping[str, Any]
) -> None:
    check_module(policy.module)
    tracer, rows = Tracer(policy), {"obs": _observations(copy.deepcopy(space))}
    if policy._info_keys:
        rows["infos"] = {key: _info_rows(policy, key, infos) for key in policy._info_keys}
    if keyed_modules.is_keyed(policy.module):
        rows |= keyed_modules.context(policy.module, lambda: np.ones(1, bool))
    rows = _with_state(tracer, rows)
    general = _General(*(tracer.trace(_batch(rows, size))[0] for size in _ROWS))
    model = general.encode(policy)
    session = checked_session(model)
    row_bytes = sum(leaf[:1].nbytes for leaf in flatten(rows["obs"]).values())
    for size in (size for size in _CHECKED_ROWS if size * row_bytes <= _CHECKED_BYTES):
        inputs = _batch(rows, size)
        trace = tracer.trace(inputs)[0]
        if not (general.covers(trace, size) or general.agrees(session, trace, inputs)):
            raise _by_batch_size(size)
    pathlib.Path(path).write_bytes(model)


class _General:
    """One graph from two traces, whose sizes it computes from the number of rows."""

    def __init__(self, one: Trace, other: Trace) -> None:
        if one.graph.key != other.graph.key:
            raise _by_batch_size(_ROWS[1])
        for guard in one.recorder.guards:
            if guard.is_branch and one.recorder.varies(guard.holds):
                raise CompileError(f"cannot export {guard.text}; choose with torch.where")
        for path in flatten(one.result, ("result",)).keys() - one.outputs.keys():
            raise CompileError(f"cannot export {path_text(path)}, which is not a tensor")
        self._one = one
        self._twins = dict(zip(one.graph.values, other.graph.values, strict=True))
        self._inputs = {
            leaf: source
            for leaf, source in one.recorder.sources.items()
            if isinstance(source, tuple) and leaf not in one.recorder.drawn
        }
        self._names = {leaf: path_text(path) for leaf, path in self._inputs.items()}
        self._noise = [leaf for leaf in one.recorder.drawn if leaf in self._twins]
        self._names |= {leaf: f"noise{at}" for at, leaf in enumerate(self._noise)}

    def encode(self, policy: Policy) -> bytes:
        one, names = self._one, dict(self._names)
        result = one.result if isinstance(one.result, Act) else Act(one.result)
        outputs = dict(zip(one.outputs.values(), flatten(result), strict=True))
        names |= {v: "next_" * (p[0] == "state") + path_text(p) for v, p in outputs.items()}
        checks = dict(zip(one.graph.outputs[len(outputs) :], one.recorder.guards, strict=True))
        names |= {value: f"check{at}" for at, value in enumerate(checks)}
        state_dict = policy.module.state_dict(keep_vars=True)
        keys = {id(weight): key for key, weight in reversed(state_dict.items())}
        stored = {}
        for leaf in one.graph.leaves:
            if isinstance(number := one.recorder.sources.get(leaf), int):
                stored[leaf] = one.weights[number].detach().numpy()
                if id(one.weights[number]) in keys:
                    names[leaf] = WEIGHT_PREFIX + keys[id(one.weights[number])]
        signature = Signature(
            {names[leaf]: path for leaf, path in self._inputs.items()},
            {names[value]: path for value, path in outputs.items()},
            sequences(result),
            {names[leaf]: self._described(leaf) for leaf in self._noise},
            {names[value]: guard.text for value, guard in checks.items()},
            {
                key: np.asarray(default).tolist()
                for key, default in policy._info_keys.items()
                if default is not REQUIRED
            },
            list(state_dict),
        )
        new = self._rebuilt()
        graph = Graph([new[value] for value in one.graph.outputs], list(self._inputs))
        return graph.encode(
            {new.get(value, value): name for value, name in names.items()},
            {new.get(value, value): self._shape(value) for value in names},
            stored | {leaf: leaf.array for leaf in graph.leaves if leaf.array is not None},
            {METADATA_KEY: msgspec.json.encode(signature).decode()},
        )

    def covers(self, trace: Trace, rows: int) -> bool:
        """Whether this is the trace that the graph stands for at that size."""
        if trace.graph.key != self._one.graph.key:
            return False
        for ours, theirs in zip(self._one.graph.leaves, trace.graph.leaves, strict=True):
            if self._one.recorder.sources.get(ours) != trace.recorder.sources.get(theirs):
                return False
            if ours.array is not None:
                fixed, per_row = self._line(ours, lambda value: value.array)
                if not np.array_equal(fixed + per_row * rows, theirs.array, equal_nan=True):
                    return False
        return True

    def agrees(self, session: Any, trace: Trace, inputs: Inputs) -> bool:
        """Whether they compute the same, as where torch skips a step for a single row."""
        given = flatten(inputs)
        feeds = {self._names[v]: np.asarray(given[p], v.dtype) for v, p in self._inputs.items()}
        drawn = [noise for leaf, noise in trace.recorder.drawn.items() if leaf in trace.graph.names]
        if len(drawn) != len(self._noise) or trace.outputs.keys() != self._one.outputs.keys():
            return False
        feeds |= {self._names[v]: x.numpy() for v, x in zip(self._noise, drawn, strict=True)}
        try:
            found = session.run(None, feeds)
        except Exception:  # shapes that do not fit; the runtime's errors have no common base
            return False
        return all(
            one.shape == other.shape and np.allclose(one, other, 1e-4, 1e-4, equal_nan=True)
            for one, other in zip(found, flatten(to_host(trace.result)).values(), strict=False)
        )

    def _rebuilt(self) -> dict[Value, Value]:
        shape = Value("Shape", [next(iter(self._inputs))], np.int64)
        rows, new = node("Gather", shape, constant(0)), {}
        for value in self._one.graph.values:
            new[value] = value
            if value.op:
                inputs = [each and new[each] for each in value.inputs]
                new[value] = Value(value.op, inputs, value.dtype, **value.attributes)
                new[value].output = value.output
            elif value.array is not None:
                fixed, per_row = self._line(value, lambda each: each.array)
                if per_row.any():
                    growth = node("Mul", cast(rows, value.dtype), constant(per_row))
                    new[value] = node("Add", growth, constant(fixed))
        return new

    def _line(self, value: Value, of: Callable[[Value], Any]) -> tuple[Any, Any]:
        """The part of an array that is fixed, and the part that comes with each row."""
        one, other = np.asarray(of(value)), np.asarray(of(self._twins[value]))
        if np.array_equal(one, other, equal_nan=True):
            return one, np.zeros_like(one)
        if one.shape != other.shape or one.dtype == bool:
            raise _by_batch_size(_ROWS[1])
        per_row = ((other - one) / (_ROWS[1] - _ROWS[0])).astype(one.dtype)
        return (one - per_row * _ROWS[0]).astype(one.dtype), per_row  # NumPy 1 widens scalars

    def _shape(self, value: Value) -> Shape:
        if value not in self._twins:  # an input that the module does not use
            return ["rows", *value.shape[1:]]
        sizes = zip(value.shape, self._twins[value].shape, strict=True)
        return [
            a if a == b else "rows" if (a, b) == _ROWS else f"{a}/{_ROWS[0]}*rows" for a, b in sizes
        ]

    def _described(self, leaf: Value) -> Noise:
        fill, given, _ = self._one.recorder.sources[leaf]
        if fill == "exponential_":
            arguments = [1 / (*given, 1)[0]]
        elif fill != "random_":
            arguments = [*given, *(0, 1)[len(given) :]]
        elif given and None not in given:
            arguments = [0, *given][-2:]
        else:
            raise CompileError("cannot export random_() without an upper bound")
        fixed, per_row = self._line(leaf, lambda value: np.int64(value.shape))
        return Noise(_KINDS.get(fill, "integers"), arguments, fixed.tolist(), per_row.tolist())


def _by_batch_size(rows: int) -> CompileError:
    return CompileError(
        f"cannot export a module that does other things for {rows} rows than for {_ROWS[0]}, as "
        "with a branch or loop on len(obs) or obs.shape[0]; compile=True can follow that"
    )


def _observations(space: Any) -> Tree:
    """A few rows. What may be a mask allows everything."""
    if isinstance(space, spaces.Dict):
        return {key: _observations(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_observations, space))
    if not isinstance(space, ARRAY_SPACES):
        return np.full(1, None)
    space.seed(0)
    rows = np.array([space.sample() for _ in range(_SAMPLES)])
    is_binary = isinstance(space, spaces.Box | spaces.MultiBinary) and np.isin(rows, (0, 1)).all()
    return np.ones_like(rows) if is_binary else rows


def _info_rows(policy: Policy, key: str, infos: Mapping[str, Any]) -> np.ndarray:
    if key in infos:
        return np.asarray(infos[key])[None]
    if key in policy._info_rows:
        return policy._info_rows[key][:1]
    if np.ndim(default := policy._info_keys[key]):
        return np.asarray(default)[None]
    raise ValueError(f"expected an example of the info {key!r}: pass infos={{{key!r}: ...}}")


def _with_state(tracer: Tracer, rows: Inputs) -> Inputs:
    """The file starts from zeros, so the module must do the same when it is given no state."""
    first = tracer.trace(_batch(rows, _SAMPLES))[0].result
    if not isinstance(first, Act) or first.state is None:
        return rows
    rows = rows | {"state": replaced(to_host(first).state, lambda _, leaf: _zeros(leaf))}
    second = tracer.trace(_batch(rows, _SAMPLES))[0].result
    for one, other in zip(flatten(first).values(), flatten(second).values(), strict=True):
        if not torch.allclose(one, other, 1e-4, 1e-4, equal_nan=True):
            raise CompileError("cannot export a module for which no state differs from zeros")
    return rows


def _zeros(leaf: Any) -> Any:
    return torch.zeros_like(leaf) if isinstance(leaf, Tensor) else np.zeros_like(leaf)


def _batch(rows: Inputs, size: int) -> Inputs:
    def repeated(_: Path, leaf: Any) -> Any:
        return leaf[np.arange(size) % len(leaf)] if isinstance(leaf, np.ndarray | Tensor) else leaf

    return replaced(rows, repeated)
