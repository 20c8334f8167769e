"""`dataset.json` and the index files. Data belongs to a dataset once the manifest lists it."""

import zlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rollout._os.files import sync
from rollout.dataset.errors import DamagedFile, DatasetError

NAME = "dataset.json"
FORMAT = "rollout-dataset"
VERSION = 2  # is written; every earlier one is read
PARTIAL = ".partial"  # ends the name of a file that is still growing
_STAMP_BYTES = 128


class File(Struct):
    """An append-only file. Bytes past `size` do not count."""

    name: str
    size: int = 0
    crc32: int = 0
    header_size: int = 0
    header_crc32: int = 0


class Block(Struct, array_like=True, gc=False):
    """Where one record batch is. `file` counts in its part's `files`."""

    file: int
    offset: int
    metadata_size: int
    body_size: int
    crc32: int


class Entry(Struct, gc=False, omit_defaults=True):
    """One rollout. A line of an index lists those of one `write`."""

    role: str | None
    clock: str
    steps: Block
    tails: Block
    episodes: Block
    moves: dict[int, int] = {}


class Part(Struct):
    """Files that were written together, for some minutes of one run."""

    run: int
    index: File
    files: list[File] = []
    rows: int = 0
    finished: bool = False


class Run(Struct):
    started: str
    config: Any


class Role(Struct):
    name: str | None
    observation_space: Any
    action_space: Any
    state_space: Any = None
    rows: int = 0


class Manifest(Struct):
    runs: list[Run] = []
    roles: list[Role] = []
    parts: list[Part] = []

    @property
    def rows(self) -> int:
        return sum(role.rows for role in self.roles)


class _Version(Struct):
    format: str
    version: int


class _Envelope(_Version):
    crc32: int
    content: msgspec.Raw


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        text = path.read_bytes()
    except OSError as error:
        raise DatasetError(f"expected a dataset in {folder}: {path}: {error.strerror}") from error
    try:
        found = msgspec.json.decode(text, type=_Version)
        if found.format != FORMAT or not 1 <= found.version <= VERSION:
            advice = "; upgrade rollout to open it" if found.version > VERSION else ""
            raise DatasetError(
                f"{path}: expected {FORMAT!r} version 1 to {VERSION}, "
                f"found {found.format!r} version {found.version}{advice}"
            )
        envelope = msgspec.json.decode(text, type=_Envelope)
        if zlib.crc32(envelope.content) != envelope.crc32:
            raise DamagedFile(path, "is damaged: it fails its checksum")
        return msgspec.json.decode(envelope.content, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFile(path, f"is damaged: {error}") from error


def version(folder: Path) -> int:
    return msgspec.json.decode((folder / NAME).read_bytes(), type=_Version).version


def stamp(folder: Path) -> bytes:
    """Its start, which has the checksum and so changes with the content."""
    with open(folder / NAME, "rb") as stream:
        return stream.read(_STAMP_BYTES)


def write(folder: Path, manifest: Manifest) -> bytes:
    """Replace it in one step, which outlasts a power cut once this returns. Returns its stamp."""
    content = msgspec.json.encode(manifest)
    envelope = _Envelope(FORMAT, VERSION, zlib.crc32(content), msgspec.Raw(content))
    draft = folder / (NAME + PARTIAL)
    text = msgspec.json.encode(envelope) + b"\n"
    draft.write_bytes(text)
    sync(draft)
    draft.replace(folder / NAME)
    sync(folder)
    return text[:_STAMP_BYTES]
