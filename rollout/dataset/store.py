"""Changes a dataset on disk, in an order that leaves it whole wherever it is cut short."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec

from rollout._os import truncate
from rollout._os.files import start_writeback, sync
from rollout.dataset import ipc, manifest
from rollout.dataset.checksums import Checked
from rollout.dataset.errors import DatasetError
from rollout.dataset.manifest import PARTIAL, Block, Entry, File, Manifest, Part, Role
from rollout.dataset.parts import PartReader
from rollout.dataset.tables import TABLES, Snapshot

FOLDERS = (*TABLES, "index", "empty")
# A part ends at the first of these.
PART_SECONDS = 600.0
PART_BYTES = 1 << 32
PART_INDEX_BYTES = 1 << 24
_WRITEBACK_BYTES = 1 << 22  # smaller writes are better gathered until the commit


class Store:
    """Only one may be open on a folder."""

    def __init__(self, folder: Path, contents: Manifest) -> None:
        self.folder = folder
        self.manifest = contents
        self.committed_rows = contents.rows
        self._part: Part | None = None
        self._part_started = 0.0
        self._numbers: dict[tuple[str, bytes], int] = {}  # of its files, by folder and header
        self._unsynced: set[Path] = set()
        self._stamp: bytes | None = None  # of the manifest that this store wrote last

    def append(self, rollouts: Sequence[tuple[Role, Snapshot]]) -> None:
        """Write past the ends of the files. Nothing counts unless all of it is written."""
        self._check_still_ours()
        if self._part is None:
            self._numbers, self._part_started = {}, time.monotonic()
        index = File(f"index/{len(self.manifest.parts):06}.jsonl")
        part = self._part or Part(len(self.manifest.runs) - 1, index)
        files, numbers, entries = list(part.files), dict(self._numbers), []
        for role, snapshot in rollouts:
            blocks = {}
            for table, batch in snapshot.batches().items():
                header, pieces = ipc.split(batch)
                folder = _folder_of(table, role.name, snapshot.rows)
                number = numbers.setdefault((folder, header), len(files))
                if number == len(files):
                    name = f"{folder}/{Path(part.index.name).stem}-{number:03}.arrow"
                    start = Checked.of(header)
                    files.append(self._extend(File(name, 0, 0, start.size, start.crc32), start))
                head, message, end = len(pieces[0]), Checked.of(*pieces), files[number].size
                blocks[table] = Block(number, end, head, message.size - head, message.crc32)
                files[number] = self._extend(files[number], message)
            entries.append(Entry(role.name, f"{snapshot.clock:x}", **blocks, moves=snapshot.moves))
        part.index = self._extend(part.index, Checked.of(msgspec.json.encode(entries), b"\n"))
        part.files, self._numbers = files, numbers
        for role, snapshot in rollouts:
            if not role.rows and role not in self.manifest.roles:
                self.manifest.roles.append(role)
            role.rows += snapshot.rows
            part.rows += snapshot.rows
        if self._part is None:
            self._part = part
            self.manifest.parts.append(part)

    def commit(self) -> None:
        """Make what has been appended part of the dataset."""
        while self._unsynced:
            sync(self._unsynced.pop())
        self._check_still_ours()
        self._stamp = manifest.write(self.folder, self.manifest)
        self.committed_rows = self.manifest.rows

    @property
    def part_is_full(self) -> bool:
        return self._part is not None and (
            time.monotonic() - self._part_started >= PART_SECONDS
            or sum(file.size for file in self._part.files) >= PART_BYTES
            or self._part.index.size >= PART_INDEX_BYTES
        )

    def finish(self) -> None:
        """Commit, and give the last part's files their footers and final names.

        It is the same for a part that this store began and for one that a crash left behind.
        """
        self.commit()
        if self.manifest.parts and not (part := self.manifest.parts[-1]).finished:
            reader, blocks = PartReader(self.folder, part), defaultdict(list)
            for entries in reader.writes():
                for block in (getattr(entry, table) for entry in entries for table in TABLES):
                    blocks[block.file].append(block)
            part.files = [
                self._seal(file, ipc.footer(reader.schema(number), blocks[number]))
                for number, file in enumerate(part.files)
            ]
            part.index, part.finished = self._seal(part.index, b""), True
            self.commit()
        self._part = None

    def sweep(self) -> None:
        """After `finish`, remove the files that were begun and never committed."""
        for folder in FOLDERS:
            for path in (self.folder / folder).rglob(f"[0-9]*{PARTIAL}"):
                path.unlink()

    def _check_still_ours(self) -> None:
        """A writer that stood still for long may have been taken for dead on another machine."""
        if self._stamp is not None and manifest.stamp(self.folder) != self._stamp:
            raise DatasetError("another run has taken the dataset over")

    def _extend(self, file: File, data: Checked) -> File:
        path = self.folder / (file.name + PARTIAL)
        if not file.size:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            self._unsynced.update(self.folder / parent for parent in Path(file.name).parents)
        with open(path, "r+b") as stream:
            stream.seek(file.size)
            stream.writelines(data.pieces)
            if data.size >= _WRITEBACK_BYTES:
                start_writeback(stream.fileno(), file.size, data.size)
        self._unsynced.add(path)
        size, crc32 = file.size + data.size, data.crc32_after(file.crc32)
        return msgspec.structs.replace(file, size=size, crc32=crc32)

    def _seal(self, file: File, footer: bytes) -> File:
        path, draft = self.folder / file.name, self.folder / (file.name + PARTIAL)
        if not draft.exists():  # a crash came between its renaming and the commit
            path.rename(draft)
        truncate(draft, file.size)
        file = self._extend(file, Checked.of(footer))
        sync(draft)
        draft.rename(path)
        self._unsynced.remove(draft)
        self._unsynced.add(path.parent)
        return file


def _folder_of(table: str, role: str | None, rows: int) -> str:
    # A rollout without rows has not learnt the types of its extras and infos. Beside the others,
    # it would spoil their common schema.
    folder = table if rows else f"empty/{table}"
    return folder if role is None else f"{folder}/role={quote(role, safe='')}"
