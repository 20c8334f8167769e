"""A tree of arrays as one Arrow column, and a *form* that says how to get the tree back."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rollout import _tree as tree
from rollout._codec import fit
from rollout._tree import Ragged, Tree
from rollout.dataset import values
from rollout.dataset.stand_ins import class_name, is_named_tuple, named_tuple
from rollout.dataset.values import Encoder
from rollout.errors import Misfit

Form = dict[str, Any]
Column = tuple[pa.Array, Form]


def to_arrow(data: Tree, rows: int, encode: Encoder, path: str) -> Column:
    """The column may share the memory of `data`."""
    if data is None:
        return pa.nulls(rows), {"kind": "none"}
    if isinstance(data, Mapping):
        parts = dict(data.items())  # iterating a TensorDict gives its rows
        fields, forms = _struct(parts, rows, encode, path)
        return fields, {"kind": "dict", "keys": list(map(encode, parts)), "fields": forms}
    if isinstance(data, tuple) or (isinstance(data, list) and _holds_columns(data, rows)):
        fields, forms = _struct(dict(enumerate(data)), rows, encode, path)
        form: Form = {"kind": "list" if isinstance(data, list) else "tuple", "fields": forms}
        if is_named_tuple(data):
            form |= {"type": class_name(data), "names": data._fields}  # type: ignore[union-attr]
        return fields, form
    if isinstance(data, Ragged):
        try:
            offsets = fit.offsets(data.offsets, rows)
        except Misfit as misfit:
            raise misfit.within(path) from None
        items, form = to_arrow(data.values, int(offsets[-1]), encode, f"{path}.values")
        lists = pa.LargeListArray.from_arrays(_numbers(offsets), items)
        return lists, {"kind": "ragged", "values": form}
    array = tree.column(data) if isinstance(data, list) else fit.as_array(data)
    if array.shape[:1] != (rows,):
        raise Misfit(f"expected {rows} rows, found {fit.describe(array)}").within(path)
    column, kind = _flat(array, encode)
    for axis in range(array.ndim - 1, 0, -1) if kind != "empty" else ():
        column = pa.FixedSizeListArray.from_arrays(column, array.shape[axis])
    return column, {"kind": kind, "dtype": encode.dtype(array.dtype), "shape": array.shape[1:]}


def json_column(items: list[Any], encode: Encoder) -> Column:
    """Objects as JSON whatever they hold, so that the column's type never changes.

    An object that comes many times, as an agent's name does, is encoded once.
    """
    distinct = dict(zip(map(id, items), items, strict=True))
    texts = {key: msgspec.json.encode(encode(item)) for key, item in distinct.items()}
    column = _strings([texts[id(item)] for item in items])
    return column, {"kind": "json", "dtype": "|O", "shape": ()}


def from_json(texts: Iterable[str]) -> list[Any]:
    text = f"[{','.join(texts)}]"
    items = msgspec.json.decode(text)
    return list(map(values.decode, items)) if '"$' in text else items


def from_arrow(column: pa.Array, form: Form) -> Tree:
    """Every array in the result is writable."""
    match form["kind"]:
        case "none":
            return None
        case "dict" | "tuple" | "list":
            parts = [from_arrow(column.field(at), part) for at, part in enumerate(form["fields"])]
            if "names" in form:
                return named_tuple(form["type"], form["names"], parts)
            if form["kind"] != "dict":
                return tuple(parts) if form["kind"] == "tuple" else parts
            return dict(zip(values.decode(form["keys"]), parts, strict=True))
        case "ragged":
            offsets = column.offsets.to_numpy().copy() if len(column) else np.zeros(1, np.int64)
            return Ragged(from_arrow(column.values, form["values"]), offsets)
    dtype, shape = values.decode_dtype(form["dtype"]), (len(column), *form["shape"])
    if form["kind"] == "empty" or not len(column):
        return np.zeros(shape, dtype)
    for _ in form["shape"]:
        column = column.values
    if form["kind"] == "json":
        flat = tree.objects(from_json(column.to_pylist())).astype(dtype, copy=False)
    elif form["kind"] == "text" or dtype.kind == "b":
        flat = column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    else:
        flat = np.frombuffer(column.buffers()[1], dtype, len(column))
    return np.require(flat, requirements=["WRITEABLE", "ALIGNED"]).reshape(shape)


def _holds_columns(items: list[Any], rows: int) -> bool:
    """Whether the list nests columns, as the state `[h, c]` does, or is a column itself."""
    lengths = set(_lengths(items))
    return lengths == {rows} or (not lengths and (not items or len(items) != rows))


def _lengths(data: Any) -> Iterator[int | None]:
    if isinstance(data, Mapping | list | tuple):
        for part in data.values() if isinstance(data, Mapping) else data:
            yield from _lengths(part)
    elif data is not None:
        has_rows = isinstance(data, Ragged) or len(getattr(data, "shape", ())) > 0
        yield len(data) if has_rows else None


def _struct(
    parts: Mapping[Any, Tree], rows: int, encode: Encoder, path: str
) -> tuple[pa.Array, list[Form]]:
    if not parts:  # not every reader takes a struct without fields
        return pa.nulls(rows), []
    columns = [to_arrow(part, rows, encode, f"{path}[{key!r}]") for key, part in parts.items()]
    arrays, forms = zip(*columns, strict=True)
    names = [key if values.is_text(key) else ascii(key) for key in parts]
    return pa.StructArray.from_arrays(arrays, names), list(forms)


def _flat(array: np.ndarray, encode: Encoder) -> tuple[pa.Array, str]:
    if not math.prod(array.shape[1:]) * array.itemsize:
        return pa.nulls(len(array)), "empty"
    if values.is_number(array.dtype):
        return _numbers(array), "number"
    if array.dtype.hasobject or array.dtype.kind == "U":
        items = array.ravel().tolist()
        if all(map(values.is_text, items)):
            return _strings([item.encode() for item in items]), "text"
        return json_column(items, encode)[0], "json"
    return _view(array, pa.binary(array.itemsize)), "bytes"


def _numbers(array: np.ndarray) -> pa.Array:
    if array.dtype.kind == "b":
        bits = pa.py_buffer(np.packbits(array, axis=None, bitorder="little"))
        return pa.Array.from_buffers(pa.bool_(), array.size, [None, bits])
    return _view(array, pa.from_numpy_dtype(array.dtype))


def _strings(texts: list[bytes]) -> pa.Array:
    # Not by `pa.array`, whose first call imports pandas if that is installed.
    offsets = Ragged.from_lengths(None, list(map(len, texts))).offsets
    buffers = map(pa.py_buffer, (offsets, b"".join(texts)))
    return pa.LargeStringArray.from_buffers(len(texts), *buffers)


def _view(array: np.ndarray, kind: pa.DataType) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return pa.Array.from_buffers(kind, array.size, [None, buffer])
