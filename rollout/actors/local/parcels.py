"""Values on their way between the learner and an actor, with their arrays in shared memory."""

import io
import pickle
import struct
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rollout._codec.pickling import Packed, Pickler
from rollout._os.mailbox import MOST_BYTES, Mailbox, SharedBytes

_HEADER = struct.Struct("q?")  # the number of the call, and whether the value is in a file
_SIZE = np.dtype(np.int64).itemsize
NOTICE = 0  # the number of a message that answers no call


class Parcel:
    """A pickled value that never changes. Each `unpack` gives arrays of their own.

    `content` is the pickle, if that is small and has no arrays. Or it is a file with the number
    of parts, their sizes, the pickle and each array's bytes. `files` are those in the value.
    """

    def __init__(self, content: bytes | SharedBytes, files: list[SharedBytes]) -> None:
        self.content, self.files = content, files

    @classmethod
    def of(cls, value: Any, shared: bool = False) -> "Parcel":
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _Pickler(file, 5, buffer_callback=buffers.append)
        pickler.files = []
        pickler.dump(value)
        if not (shared or buffers or file.tell() > MOST_BYTES - _HEADER.size):
            return cls(file.getvalue(), pickler.files)
        parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        sizes = np.array([len(parts), *map(len, parts)], np.int64)
        return cls(SharedBytes.of([sizes.data.cast("B"), *parts]), pickler.files)

    def unpack(self) -> Any:
        pickled, *buffers = self._parts()
        unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
        unpickler.files = self.files
        return unpickler.load()

    def _parts(self) -> list[Any]:
        if isinstance(file := self.content, bytes):
            return [file]

        def read(sizes: list[int], offset: int) -> list[np.ndarray]:
            parts = [np.empty(size, np.uint8) for size in sizes]
            file.read_into([part.data for part in parts], offset)
            return parts

        count = read([_SIZE], 0)[0].view(np.int64).item()
        sizes = read([count * _SIZE], _SIZE)[0].view(np.int64).tolist()
        return read(sizes, (1 + count) * _SIZE)


class Failure(NamedTuple):
    """What a call has raised."""

    error: Packed | None  # None if it cannot be pickled
    cause: Packed | None
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = "".join(traceback.format_exception(error))
        return cls(_packed(error), _packed(error.__cause__), text)

    def rebuilt(self) -> tuple[BaseException, BaseException | None]:
        error = _unpacked(self.error) or RuntimeError(self.traceback.strip().splitlines()[-1])
        return error, _unpacked(self.cause)


def send(mailbox: Mailbox, number: int, value: Any) -> None:
    parcel = Parcel.of(value)
    if isinstance(parcel.content, bytes):
        mailbox.send(_HEADER.pack(number, False) + parcel.content, parcel.files)
    else:
        mailbox.send(_HEADER.pack(number, True), [*parcel.files, parcel.content])


def receive(mailbox: Mailbox) -> tuple[int, Parcel] | None:
    if (received := mailbox.receive()) is None:
        return None
    message, files = received
    number, in_file = _HEADER.unpack_from(message)
    return number, Parcel(files.pop() if in_file else message[_HEADER.size :], files)


class _Pickler(Pickler):
    """A file travels beside the pickle, which has its index. Plain arrays take a shorter way."""

    files: list[SharedBytes]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and obj.dtype.kind in "biuf" and obj.size:
            buffer = pickle.PickleBuffer(np.ascontiguousarray(obj).data)
            return np.ndarray, (obj.shape, obj.dtype.str, buffer)
        if type(obj) is SharedBytes:
            self.files.append(obj)
            return _file, (len(self.files) - 1,)
        return super().reducer_override(obj)


def _file(index: int) -> SharedBytes:
    raise pickle.UnpicklingError("shared memory can be unpickled only from its parcel")


class _Unpickler(pickle.Unpickler):
    files: list[SharedBytes]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.files.__getitem__ if found is _file else found


def _packed(error: BaseException | None) -> Packed | None:
    with suppress(Exception):  # the traceback has all that matters
        return Packed(error)
    return None


def _unpacked(packed: Packed | None) -> BaseException | None:
    with suppress(Exception):
        return packed.unpack() if packed else None
    return None
