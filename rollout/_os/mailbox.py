"""Hands bytes to another process in shared memory, and tells it so over a socket."""

import errno
import math
import os
import select
import socket
import struct
import threading
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product

from rollout._os.backend import PORTABLE, files
from rollout._os.segments import create_segment
from rollout._os.system import NO_SIGPIPE

MOST_BYTES = 1 << 15  # of a message
_MOST_FILES = 250  # that the system takes at a time
_BUFFER_BYTES = 1 << 18  # macOS gives a socket 8 KB unless asked
_HEADER = struct.Struct("II")  # of a message: its bytes, and its number of files
_FULL = errno.EAGAIN, errno.ENOBUFS, errno.EMSGSIZE  # macOS says the last when files do not fit
_NO_ROOM = errno.EMFILE, errno.EMSGSIZE  # for files that arrive; Linux sets a flag instead


class SharedBytes:
    """A file in memory that is written once, before anyone else has it.

    It has no name, and on Linux is not in /dev/shm. It lasts while a process or a message holds it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def of(cls, buffers: list[memoryview]) -> "SharedBytes":
        # The portable memory file would take every rollout to the disk.
        shared = cls(create_segment(sum(map(len, buffers))) if PORTABLE else files.memory_file())
        files.write_shared(shared.descriptor, buffers, 0)
        return shared

    def read_into(self, buffers: list[memoryview], offset: int) -> None:
        files.read_shared(self.descriptor, buffers, offset)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


class Mailbox:
    """One end of a connection. It never blocks: what does not fit goes out in a later `wait`.

    Any thread may send. A message arrives whole or not at all, even if its sender is killed.
    """

    def __init__(self, descriptor: int) -> None:
        self.ended = False  # the other end has gone, and all that it sent has been received
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._socket.set_inheritable(False)
        self._unsent: deque[tuple[bytes, Sequence[SharedBytes]]] = deque()
        self._bytes = bytearray()  # of the messages that are arriving
        self._files: list[SharedBytes] = []  # likewise
        self._lock = threading.RLock()

    @classmethod
    def pair(cls) -> tuple["Mailbox", "Mailbox"]:
        one, other = socket.socketpair()
        for end, buffer in product((one, other), (socket.SO_SNDBUF, socket.SO_RCVBUF)):
            end.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes, files: Sequence[SharedBytes]) -> None:
        """Files need a byte to travel with, so each lot of them gets one, after the message."""
        starts = range(0, len(files), _MOST_FILES)
        lots = [(b"+", files[start : start + _MOST_FILES]) for start in starts] or [(b"", files)]
        lots[0] = _HEADER.pack(len(message), len(files)) + message + lots[0][0], lots[0][1]
        with self._lock:
            self._unsent += lots
            self._flush()

    def receive(self) -> tuple[bytes, list[SharedBytes]] | None:
        """The next message, if one has come. Call it until none has, before a `wait`."""
        while (message := self._take()) is None and not self.ended:
            try:
                self._read()
            except BlockingIOError:
                break
            except ConnectionResetError:  # it has left ours unread
                continue
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                self.close()
                lost = "a message was lost, since this process has too many open files"
                raise OSError(lost) from None
        return message

    def stop_receiving(self) -> None:
        """End `receive`, and wake a thread that waits for it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._lock:
            self.ended = True
            self._socket.close()
            self._unsent.clear()
            self._bytes, self._files = bytearray(), []

    def _read(self) -> None:
        data, descriptors, flags, _ = socket.recv_fds(self._socket, 2 * MOST_BYTES, _MOST_FILES)
        self._files += map(SharedBytes, descriptors)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)  # recv_fds ignores its flags
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._bytes += data
        self.ended = not data

    def _take(self) -> tuple[bytes, list[SharedBytes]] | None:
        if len(self._bytes) < _HEADER.size:
            return None
        size, count = _HEADER.unpack_from(self._bytes)
        if len(self._bytes) < (end := _HEADER.size + size + math.ceil(count / _MOST_FILES)):
            return None
        message = bytes(self._bytes[_HEADER.size : _HEADER.size + size]), self._files[:count]
        del self._bytes[:end], self._files[:count]
        return message

    def _flush(self) -> None:
        with self._lock:
            while self._unsent and not self.ended:
                data, files = self._unsent[0]
                descriptors = array("i", [file.descriptor for file in files])
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if files else []
                try:
                    sent = self._socket.sendmsg([data], rights, NO_SIGPIPE)
                except ConnectionError:  # `receive` will tell
                    sent = len(data)
                except OSError as error:
                    if error.errno not in _FULL:
                        raise
                    return
                if sent < len(data):
                    self._unsent[0] = data[sent:], ()  # the files went with the first byte
                else:
                    self._unsent.popleft()


def wait(mailboxes: Iterable[Mailbox], seconds: float) -> None:
    """Sleep until one of these has something to receive, or has room for what is unsent."""
    events = select.poll()
    for mailbox in mailboxes:
        if not mailbox.ended:
            mailbox._flush()
            events.register(mailbox, select.POLLIN | select.POLLOUT * bool(mailbox._unsent))
    events.poll(1000 * seconds)
