"""What an ONNX file takes and gives, in a policy's terms, and whether that fits an env."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces

from rollout._codec.spaces import ARRAY_SPACES
from rollout.errors import Misfit
from rollout.onnx.runtime import Session
from rollout.onnx.trees import Path, path_text

METADATA_KEY = "rollout"
WEIGHT_PREFIX = "module."
_DTYPES = {"float": "float32", "double": "float64"}


class Noise(msgspec.Struct):
    """An input to fill with draws. Each of its sizes is `fixed + per_row * rows`."""

    kind: str  # uniform, normal, exponential or integers, with NumPy's arguments
    arguments: list[int | float]
    fixed: list[int]
    per_row: list[int]


class Signature(msgspec.Struct):
    """An exported file has it as JSON in its metadata. The keys are names in the graph."""

    inputs: dict[str, Path]  # from "obs", "infos", "state" or "first"
    outputs: dict[str, Path]  # from "action", "extras" or "state"
    tuples: list[Path] = []  # the containers of outputs that are not dicts
    noise: dict[str, Noise] = {}
    checks: dict[str, str] = {}  # outputs that must be true throughout, and what they stand for
    info_defaults: dict[str, Any] = {}
    weights: list[str] = []  # the module's state dict, of which the graph may need only a part

    @classmethod
    def of(cls, session: Session) -> "Signature":
        """In a file from elsewhere, the first output is the action, and the others are extras."""
        if text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY):
            return msgspec.json.decode(text, type=cls)
        names = [each.name for each in session.get_inputs()]
        action, *extras = (each.name for each in session.get_outputs())
        inputs = {name: ("obs", name)[: 1 + (len(names) > 1)] for name in names}
        return cls(inputs, {action: ("action",)} | {name: ("extras", name) for name in extras})


class Port:
    """An input or output of a graph."""

    def __init__(self, declared: Any) -> None:
        kind = declared.type.removeprefix("tensor(").removesuffix(")")
        if kind == declared.type or kind == "string":
            raise Misfit(f"expected {declared.name} to hold numbers, found {declared.type}")
        self.dtype = np.dtype(_DTYPES.get(kind, kind))
        self.shape: Any = tuple(size if isinstance(size, int) else None for size in declared.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether its rows may have this shape. A graph need not declare one."""
        row = self.shape[1:]
        same = len(row) == len(shape) and all(
            a in (None, b) for a, b in zip(row, shape, strict=True)
        )
        return same or not self.shape

    def check_input(self, path: Path, dtype: Any, shape: tuple[int, ...]) -> None:
        kinds = {self.dtype.kind, np.dtype(dtype).kind}
        casts = kinds == {"f"} or ("f" not in kinds and np.can_cast(dtype, self.dtype))
        if not (self.fits(shape) and (casts or (path[0] == "infos" and kinds <= set("biuf")))):
            takes = f"the file takes rows of {self.dtype} and shape {self.shape[1:]}"
            raise Misfit(f"{takes}, found {dtype} and shape {shape}").within(path_text(path))


def check_observations(ports: Mapping[Path, Port], space: Any) -> None:
    found = dict(space_leaves(space, ("obs",)))
    for path, port in ports.items():
        if path[0] == "obs":
            leaf = array_space(found, path, "takes")
            port.check_input(path, leaf.dtype, leaf.shape)


def check_actions(ports: Mapping[Path, Port], space: Any) -> None:
    found = dict(space_leaves(space, ("action",)))
    for path, port in ports.items():
        if path[0] == "action":
            leaf = array_space(found, path, "gives")
            if not port.fits(leaf.shape):
                gives = f"the file gives rows of {port.dtype} and shape {port.shape[1:]}"
                raise Misfit(f"{gives}, found {leaf}").within(path_text(path))
    if missing := found.keys() - ports.keys():
        raise Misfit(f"the file gives no {path_text(min(missing, key=str))}, which {space} has")


def array_space(found: Mapping[Path, Any], path: Path, verb: str) -> Any:
    if not isinstance(found.get(path), ARRAY_SPACES):
        listed = ", ".join(f"{path_text(each)} in {space}" for each, space in found.items())
        raise Misfit(f"the file {verb} an array {path_text(path)}, found {listed}")
    return found[path]


def space_leaves(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from space_leaves(part, (*path, key))
    else:
        yield path, space
