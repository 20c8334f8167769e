"""Runs a graph on ONNX Runtime, on arrays that stay in place from call to call."""

import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

# Otherwise the import starts a thread that sends usage data, and that a fork would find at work.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

Session: TypeAlias = onnxruntime.InferenceSession


def open_session(model: bytes, threads: int, optimize: bool) -> Session:
    """With one thread, it starts none. More of them sleep between calls."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # what fails is raised
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return Session(model, options, providers=["CPUExecutionProvider"])


class Scratch:
    """Memory that calls of all batch sizes share, so that it grows only with the largest."""

    def __init__(self) -> None:
        self._blocks: dict[Any, np.ndarray] = {}

    def array(self, key: Any, dtype: Any, shape: Iterable[int]) -> np.ndarray:
        shape = tuple(shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if key not in self._blocks or len(self._blocks[key]) < size:
            self._blocks[key] = np.empty(2 * size + 8, np.uint8)
        return self._blocks[key][:size].view(dtype).reshape(shape)


class Binding:
    """`run()` reads and writes the arrays themselves, at half the cost of `Session.run`."""

    def __init__(self, session: Session, outputs: Mapping[str, np.ndarray]) -> None:
        self._binding = session.io_binding()
        self._arrays = dict(outputs)  # the runtime holds only their addresses
        for name, array in outputs.items():
            self._binding.bind_output(name, *_place(array))
        self.run = partial(session.run_with_iobinding, self._binding)

    def feed(self, name: str, array: np.ndarray) -> None:
        """The array must be contiguous."""
        if self._arrays.get(name) is not array:
            self._binding.bind_input(name, *_place(array))
            self._arrays[name] = array


def _place(array: np.ndarray) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data
