"""Runs an ONNX file on a batch."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout._collect.act import Act
from rollout._data.batch import REQUIRED, Batch
from rollout._pool.arguments import count
from rollout.errors import Misfit, UsageError
from rollout.onnx.runtime import open_session
from rollout.onnx.signature import (
    WEIGHT_PREFIX,
    Noise,
    Port,
    Signature,
    check_actions,
    check_observations,
)
from rollout.onnx.trees import Path, filled, flatten, nested, path_text


class Policy:
    """Runs a file from `rollout.torch.export`, or another graph from observations to actions.

    In another graph, one input is the observation, and several are the keys of a dict. The first
    output is the action, and the others are extras. The first axis must be dynamic.

    Args:
        path: It is read once. A pickled policy carries the graph.
        seed: For the noise that it samples with.
        threads: ONNX Runtime's, during a call.

    Raises:
        Misfit: The file is no ONNX model, or takes only one batch size.
    """

    __module__ = "rollout.onnx"

    def __init__(
        self, path: str | os.PathLike[str], *, seed: int | None = None, threads: int = 1
    ) -> None:
        self._name = os.fspath(path)
        self._threads = count("threads", threads)
        self._generator = np.random.default_rng(seed)
        self._open(pathlib.Path(path).read_bytes())

    def __call__(self, batch: Batch) -> Any:
        rows, signature = len(batch), self._signature
        given = flatten({"obs": batch.obs, "state": batch.state})
        feeds = {
            name: self._input(self._inputs[name], path, given, batch)
            for name, path in signature.inputs.items()
        } | {name: self._draw(name, noise, rows) for name, noise in signature.noise.items()}
        results = dict(zip(self._outputs, self._session.run(None, feeds), strict=True))
        for name, text in signature.checks.items():
            if 0 in results[name].tobytes():  # quicker than `all`
                raise UsageError(f"{self._name} met values that it was not exported for: {text}")
        parts = filled(self._skeleton, results)
        return Act(**parts) if len(parts) > 1 else parts["action"]

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_name", "_threads", "_generator", "_model")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._model)

    def check_spaces(self, observation_space: Any, action_space: Any = None) -> None:
        """Raise `Misfit` unless the file fits an env with these spaces. A collector calls it."""
        inputs, outputs = self._signature.inputs.items(), self._signature.outputs.items()
        check_observations({path: self._inputs[name] for name, path in inputs}, observation_space)
        if action_space is not None:
            check_actions({path: self._outputs[name] for name, path in outputs}, action_space)

    def get_weights(self) -> dict[str, np.ndarray]:
        """Those in the graph, named as in the state dict of the module that was exported."""
        import onnx

        stored = self._stored(onnx.load_from_string(self._model))
        return {key: onnx.numpy_helper.to_array(each).copy() for key, each in stored.items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Load those of `get_weights`, here or on a torch policy. The file stays as it is.

        Raises:
            Misfit: One is missing, unknown or of another shape. Nothing has changed.
        """
        import onnx

        model = onnx.load_from_string(self._model)
        stored = self._stored(model)
        missing = sorted(stored.keys() - weights.keys())
        unknown = sorted(weights.keys() - stored.keys() - set(self._signature.weights))
        if missing or unknown:
            raise Misfit(f"expected the weights of {self._name}, found {missing=} and {unknown=}")
        for key, tensor in stored.items():
            old, new = onnx.numpy_helper.to_array(tensor), np.asarray(weights[key])
            if new.shape != old.shape:
                raise Misfit(f"expected shape {old.shape}, found {new.shape}").within(key)
            tensor.CopyFrom(onnx.numpy_helper.from_array(new.astype(old.dtype), tensor.name))
        self._open(model.SerializeToString())

    def _stored(self, model: Any) -> dict[str, Any]:
        tensors = {each.name: each for each in model.graph.initializer}
        if not self._signature.weights:
            return tensors
        keys = (key for key in self._signature.weights if WEIGHT_PREFIX + key in tensors)
        return {key: tensors[WEIGHT_PREFIX + key] for key in keys}

    def _open(self, model: bytes) -> None:
        try:
            session = open_session(model, self._threads, optimize=True)
        except Exception as error:  # the runtime's errors have no common base
            raise Misfit(f"expected {self._name} to be an ONNX model, found: {error}") from None
        self._model, self._session, self._signature = model, session, Signature.of(session)
        self._inputs = {each.name: Port(each) for each in session.get_inputs()}
        self._outputs = {each.name: Port(each) for each in session.get_outputs()}
        names = {path: name for name, path in self._signature.outputs.items()}
        self._skeleton = nested(names, self._signature.tuples)
        for name in self._signature.inputs:
            if (shape := self._inputs[name].shape) and shape[0] is not None:
                found = f"{name} of shape {shape}; export it with a dynamic first axis"
                raise Misfit(f"expected {self._name} to take any number of rows, found {found}")

    def _input(self, port: Port, path: Path, given: Mapping[Path, Any], batch: Batch) -> np.ndarray:
        array: Any
        if path[0] == "infos":
            array = batch.infos.column(
                path[1], self._signature.info_defaults.get(path[1], REQUIRED)
            )
        elif path[0] == "first":
            array = batch.first
        elif path[0] == "state" and batch.state is None:
            array = np.zeros((len(batch), *port.shape[1:]), port.dtype)
        elif not isinstance(array := given.get(path), np.ndarray):
            found = ", ".join(map(path_text, given))
            raise Misfit(f"the file takes an array {path_text(path)}, found {found}")
        if array.dtype != port.dtype or array.shape[1:] != port.shape[1:]:
            port.check_input(path, array.dtype, array.shape[1:])
        return array.astype(port.dtype, copy=False)

    def _draw(self, name: str, noise: Noise, rows: int) -> np.ndarray:
        shape = [
            fixed + each * rows for fixed, each in zip(noise.fixed, noise.per_row, strict=True)
        ]
        dtype = self._inputs[name].dtype
        if noise.kind == "uniform":  # a float64 that is rounded could reach the upper bound
            low, high = noise.arguments
            return np.asarray(low + (high - low) * self._generator.random(shape, dtype), dtype)  # type: ignore[call-overload]
        if noise.kind not in ("normal", "exponential", "integers"):
            raise Misfit(f"{self._name} asks for noise of an unknown kind, {noise.kind!r}")
        return getattr(self._generator, noise.kind)(*noise.arguments, size=shape).astype(dtype)
