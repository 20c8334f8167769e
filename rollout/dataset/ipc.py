"""The pieces of an Arrow IPC file: a header, a message per record batch, and a footer.

pyarrow can finish only a file that it has open. With the pieces apart, a file that a crash left
behind gets its footer without being copied.
"""

import struct
from collections.abc import Sequence

import pyarrow as pa

from rollout.dataset.manifest import Block

_MAGIC = b"ARROW1\0\0"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BLOCK = struct.Struct("<qi4xq")  # `Block` in Arrow's File.fbs
# Images shrink much more at Zstandard's level 1. Rows of a few numbers hardly do, and come so fast
# that its time would slow collection.
_WIDE_ROW_BYTES = 1024
_THOROUGH, _QUICK = (
    pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", level), use_threads=False, allow_64bit=True)
    for level in (1, -5)
)


def split(batch: pa.RecordBatch) -> tuple[bytes, pa.Buffer]:
    """The header of a file that can hold the batch, and the batch's message."""
    sink = pa.BufferOutputStream()
    wide = batch.get_total_buffer_size() > _WIDE_ROW_BYTES * len(batch)
    with pa.ipc.new_stream(sink, batch.schema, options=_THOROUGH if wide else _QUICK) as writer:
        writer.write_batch(batch)
    stream = sink.getvalue()
    start = metadata_size(stream)
    return _MAGIC + stream[:start].to_pybytes(), stream[start : -len(_END_OF_STREAM)]


def metadata_size(message: pa.Buffer) -> int:
    """A message starts with a marker, the length of its metadata, and the metadata."""
    return 8 + _number("<i", message, 4)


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


def _number(layout: str, data: pa.Buffer | bytearray, offset: int) -> int:
    return struct.unpack_from(layout, data, offset)[0]
