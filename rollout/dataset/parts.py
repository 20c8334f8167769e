"""Reads the files of one part, and checks every byte that it reads."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import pyarrow as pa

from rollout._os import fstat
from rollout.dataset import ipc
from rollout.dataset.errors import DamagedFile
from rollout.dataset.manifest import PARTIAL, Block, Entry, File, Part

_LINE = msgspec.json.Decoder(list[Entry])
_CHUNK = 1 << 22


class PartReader:
    def __init__(self, folder: Path, part: Part) -> None:
        self.part = part
        self._folder = folder
        self._schemas: dict[int, pa.Schema] = {}

    def check(self, *, contents: bool) -> Iterator[DamagedFile]:
        """The files that are missing or too short and, with `contents`, those that have changed."""
        for file in (self.part.index, *self.part.files):
            try:
                with self._open(file) as stream:
                    starts, crc32 = range(0, file.size, _CHUNK), 0
                    for start in starts if contents else ():
                        crc32 = zlib.crc32(stream.read(min(_CHUNK, file.size - start)), crc32)
                    if contents and crc32 != file.crc32:
                        raise DamagedFile(Path(stream.name), "is damaged: it fails its checksum")
            except DamagedFile as damage:
                yield damage

    def writes(self) -> Iterator[list[Entry]]:
        index = self.part.index
        lines = self._read(index, 0, index.size, index.crc32).to_pybytes().splitlines()
        return map(_LINE.decode, lines)

    def schema(self, number: int) -> pa.Schema:
        if number not in self._schemas:
            file = self.part.files[number]
            header = self._read(file, 0, file.header_size, file.header_crc32)
            self._schemas[number] = ipc.schema_of(header.to_pybytes())
        return self._schemas[number]

    def batch(self, block: Block) -> pa.RecordBatch:
        size = block.metadata_size + block.body_size
        message = self._read(self.part.files[block.file], block.offset, size, block.crc32)
        return pa.ipc.read_record_batch(message, self.schema(block.file))

    def _read(self, file: File, offset: int, size: int, crc32: int) -> pa.Buffer:
        data = pa.allocate_buffer(size)
        with self._open(file) as stream:
            stream.seek(offset)
            stream.readinto(data)  # type: ignore[attr-defined]
            if zlib.crc32(data) != crc32:
                problem = f"is damaged: bytes {offset} to {offset + size} fail their checksum"
                raise DamagedFile(Path(stream.name), problem)
        return data

    @contextmanager
    def _open(self, file: File) -> Iterator[BinaryIO]:
        path, stream = self._folder / file.name, None
        try:
            if not self.part.finished:
                with suppress(FileNotFoundError):  # it has been finished since
                    stream = open(f"{path}{PARTIAL}", "rb")  # noqa: SIM115
            with stream or open(path, "rb") as stream:
                size = fstat(stream.fileno()).st_size
                if size < file.size or (self.part.finished and size > file.size):
                    problem = f"is damaged: expected {file.size} bytes, found {size}"
                    raise DamagedFile(Path(stream.name), problem)
                yield stream
        except FileNotFoundError:
            raise DamagedFile(path, "is missing") from None
        except OSError as error:
            raise DamagedFile(path, f"cannot be read: {error.strerror}") from error
