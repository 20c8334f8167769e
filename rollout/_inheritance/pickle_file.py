"""Pickles in a file in memory, for workers that were not forked from the caller.

Large arrays lie beside the pickles, once each, and workers map them copy-on-write. So they cost
memory once for the whole pool, and an env that writes to one disturbs no other worker.
"""

import os
import pickle
from typing import Any, NamedTuple

import numpy as np

from rollout._codec.pickling import Pickler
from rollout._os.files import memory_file

_LARGE = 1 << 16
_ALIGNMENT = 64


class Place(NamedTuple):
    """Where one value is."""

    pickled: slice
    buffers: list[slice]

    @property
    def pickled_bytes(self) -> int:
        return self.pickled.stop - self.pickled.start


class PickleFile:
    def __init__(self) -> None:
        self._file = open(memory_file(), "wb")  # noqa: SIM115
        self._written: dict[tuple[int, int], slice] = {}  # by address and size
        self._alive: list[Any] = []  # or another buffer could get the same address

    def fileno(self) -> int:
        self._file.flush()
        return self._file.fileno()

    def add(self, value: Any) -> Place:
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LARGE:
                large.append(raw)
            return raw.nbytes < _LARGE

        start = self._file.tell()
        Pickler(self._file, 5, buffer_callback=stays_inside).dump(value)
        return Place(slice(start, self._file.tell()), list(map(self._add_buffer, large)))

    def close(self) -> None:
        self._file.close()
        self._alive.clear()

    def _add_buffer(self, raw: memoryview) -> slice:
        key = np.frombuffer(raw, np.uint8).ctypes.data, raw.nbytes
        if key not in self._written:
            start = self._file.seek(-self._file.tell() % _ALIGNMENT, os.SEEK_CUR)
            self._written[key] = slice(start, start + self._file.write(raw))
            self._alive.append(raw)
        return self._written[key]


def unpack(pickles: memoryview, place: Place) -> Any:
    return pickle.loads(pickles[place.pickled], buffers=[pickles[each] for each in place.buffers])
