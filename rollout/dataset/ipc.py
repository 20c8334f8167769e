"""The pieces of an Arrow IPC file: a header, a message per record batch, and a footer.

pyarrow can finish only a file that it has open. With the pieces apart, a file that a crash left
behind gets its footer without being copied.
"""

import io
import struct
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from rollout.dataset.manifest import Block

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BLOCK = struct.Struct("<qi4xq")  # `Block` in Arrow's File.fbs
# Images shrink much more at Zstandard's level 1. Rows of a few numbers hardly do, and come so fast
# that its time would slow collection.
_WIDE_ROW_BYTES = 1024
_THOROUGH, _QUICK = pa.Codec("zstd", 1), pa.Codec("zstd", -5)
# Noisy frames compress more slowly than a disk writes, and to little effect. Samples tell.
_LARGE_BYTES = 1 << 22
_SAMPLES, _SAMPLE_BYTES = 4, 1 << 17
_WORTHWHILE_RATIO = 0.75


class _Pieces(io.RawIOBase):
    """A sink that keeps the buffers which it is given, and so copies no column."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(data)
        return len(data)


def split(batch: pa.RecordBatch) -> tuple[bytes, list[Any]]:
    """The header of a file that can hold the batch, and the pieces of the batch's message."""
    sink = _Pieces()
    options = pa.ipc.IpcWriteOptions(compression=_codec(batch), use_threads=False, allow_64bit=True)
    with pa.ipc.new_stream(pa.PythonFile(sink, "w"), batch.schema, options=options) as writer:
        writer.write_batch(batch)
        pieces = list(sink.pieces)  # without the end of the stream
    schema, head = _take_metadata(pieces), _take_metadata(pieces)
    return _MAGIC + schema, [head, *pieces]


def _take_metadata(pieces: list[Any]) -> bytes:
    """A message starts with a marker, the length of its metadata, and the metadata."""
    taken = b""
    while len(taken) < 8 or len(taken) < 8 + _number("<i", taken, 4):
        taken += pieces.pop(0)
    return taken


def _codec(batch: pa.RecordBatch) -> pa.Codec | None:
    size = batch.get_total_buffer_size()
    if size <= _WIDE_ROW_BYTES * len(batch):
        return _QUICK
    if size < _LARGE_BYTES:
        return _THOROUGH
    buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
    shrunk = sum(len(buffer) * _ratio(buffer) for buffer in buffers)
    return _THOROUGH if shrunk < _WORTHWHILE_RATIO * size else None


def _ratio(buffer: pa.Buffer) -> float:
    starts = range(0, len(buffer), max(len(buffer) // _SAMPLES + 1, _SAMPLE_BYTES))
    samples = [buffer[start : start + _SAMPLE_BYTES] for start in starts]
    return sum(len(_THOROUGH.compress(sample)) for sample in samples) / sum(map(len, samples))


def schema_of(header: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(header[len(_MAGIC) :]))


def footer(schema: pa.Schema, blocks: Sequence[Block]) -> bytes:
    """That of a file with as many empty batches, with the true places filled in."""
    sink = pa.BufferOutputStream()
    empty = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
    with pa.ipc.new_file(sink, schema) as writer:
        for _ in blocks:
            writer.write_batch(empty)
    model = sink.getvalue()
    trailer = 4 + len(b"ARROW1")
    data = bytearray(model[-trailer - _number("<i", model, len(model) - trailer) :])
    # A FlatBuffers table finds its fields through a vtable. `recordBatches` is the fourth.
    table = _number("<I", data, 0)
    vtable = table - _number("<i", data, table)
    field = table + _number("<H", data, vtable + 4 + 2 * 3)
    first = field + _number("<I", data, field) + 4
    for at, block in enumerate(blocks):
        place = first + at * _BLOCK.size
        _BLOCK.pack_into(data, place, block.offset, block.metadata_size, block.body_size)
    return _END_OF_STREAM + data


def _number(layout: str, data: pa.Buffer | bytes | bytearray, offset: int) -> int:
    return struct.unpack_from(layout, data, offset)[0]
