"""Nested arrays in one `.npz` file, whose header is a Python literal, as that of a `.npy` is."""

import ast
import io
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from rollout._os.files import sync
from rollout._tree import Ragged

T = TypeVar("T")

FORMAT, VERSION = "rollout.Replay", 1
_PIECE_BYTES = 2**28  # the pickle protocol of `torch.save` takes no value of 4 GiB


def write(path: Path, state: dict[str, Any]) -> None:
    """The file at `path` is the old one until the new one is whole."""
    unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with unfinished.open("xb") as file:
            _dump(file, state)
        sync(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync(path.parent)


def pieces(state: dict[str, Any]) -> list[bytes]:
    """The bytes of that file."""
    file = io.BytesIO()
    _dump(file, state)
    file.seek(0)
    return list(iter(partial(file.read, _PIECE_BYTES), b""))


def read(file: BinaryIO, name: object, allow_pickle: bool, restore: Callable[[Any], T]) -> T:
    try:
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=allow_pickle)
        header = ast.literal_eval(arrays["header"].tobytes().decode())
        if (found := (header["format"], header["version"])) != (FORMAT, VERSION):
            raise ValueError(f"expected the format {(FORMAT, VERSION)}, found {found}")
        return restore(_filled(header["state"], arrays))
    except (MemoryError, OSError):
        raise
    except Exception as error:  # each layer has its own errors for damaged bytes
        raise ValueError(f"cannot load {name} as a Replay: {error}") from error


def _dump(file: BinaryIO, state: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []
    header = repr({"format": FORMAT, "version": VERSION, "state": _outline(state, arrays)})
    np.savez(file, *arrays, header=np.frombuffer(header.encode(), np.uint8))


def _outline(value: Any, arrays: list[np.ndarray]) -> Any:
    """`value` with `[number]` for each array, and `[values, offsets]` for each `Ragged`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return [len(arrays) - 1]
    if isinstance(value, Ragged):
        return [_outline(value.values, arrays), _outline(value.offsets, arrays)]
    if isinstance(value, dict):
        return {_literal(key): _outline(part, arrays) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_outline(part, arrays) for part in value)
    return value


def _literal(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    try:
        return ast.literal_eval(repr(key))
    except (SyntaxError, ValueError):
        raise TypeError(f"expected keys that are strings or numbers, found {key!r}") from None


def _filled(outline: Any, arrays: Any) -> Any:
    if isinstance(outline, list) and len(outline) == 1:
        return arrays[f"arr_{outline[0]}"]
    if isinstance(outline, list):
        return Ragged(*(_filled(part, arrays) for part in outline))
    if isinstance(outline, dict):
        return {key: _filled(part, arrays) for key, part in outline.items()}
    if isinstance(outline, tuple):
        return tuple(_filled(part, arrays) for part in outline)
    return outline
