"""Hands bytes to another process in shared memory, and tells it so over a socket."""

import os
import select
import socket
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from rollout._os.system import memory_file

MOST_BYTES = 1 << 15  # of a message
_MOST_FILES, _MOST_BUFFERS = 250, 1024  # that Linux takes at a time
_MORE, _LAST = b"+", b"."


class SharedBytes:
    """A file in memory that is written once, before anyone else has it.

    It has no name and is not in /dev/shm. It lasts while a process or a message holds it.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def of(cls, buffers: list[memoryview]) -> "SharedBytes":
        shared = cls(memory_file())
        shared._transfer(os.pwritev, buffers, 0)
        return shared

    def read_into(self, buffers: list[memoryview], offset: int) -> None:
        self._transfer(os.preadv, buffers, offset)

    def _transfer(self, call: Callable[..., int], buffers: list[memoryview], offset: int) -> None:
        """One call takes only so many buffers, and 2 GB."""
        left = deque(filter(None, buffers))
        while left:
            if not (size := call(self.descriptor, list(islice(left, _MOST_BUFFERS)), offset)):
                raise EOFError("the shared memory is shorter than its message says")
            offset += size
            while left and len(left[0]) <= size:
                size -= len(left.popleft())
            if size:
                left[0] = left[0][size:]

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
        self._files: list[SharedBytes] = []  # of the message that is arriving
        self._lock = threading.RLock()

    @classmethod
    def pair(cls) -> tuple["Mailbox", "Mailbox"]:
        one, other = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes, files: Sequence[SharedBytes]) -> None:
        with self._lock:
            while len(files) > _MOST_FILES:
                self._unsent.append((_MORE, files[:_MOST_FILES]))
                files = files[_MOST_FILES:]
            self._unsent.append((_LAST + message, files))
            self._flush()

    def receive(self) -> tuple[bytes, list[SharedBytes]] | None:
        """The next message, if one has come."""
        while not self.ended:
            try:
                data, descriptors, flags, _ = socket.recv_fds(
                    self._socket, MOST_BYTES + 1, _MOST_FILES
                )
            except BlockingIOError:
                break
            except ConnectionResetError:  # it has left ours unread, and its own come next
                continue
            self._files += map(SharedBytes, descriptors)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)  # recv_fds ignores its flags
            if flags & socket.MSG_CTRUNC:
                self.close()
                raise OSError("a message was lost, since this process has too many open files")
            self.ended = not data
            if data.startswith(_LAST):
                files, self._files = self._files, []
                return data[1:], files
        return None

    def stop_receiving(self) -> None:
        """End `receive`, and wake a thread that waits for it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self._lock:
            self.ended = True
            self._socket.close()
            self._unsent.clear()
            self._files = []

    def _flush(self) -> None:
        with self._lock:
            while self._unsent and not self.ended:
                data, files = self._unsent[0]
                descriptors = array("i", [file.descriptor for file in files])
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)] if files else []
                try:
                    self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    return
                except ConnectionError:  # `receive` will tell
                    pass
                self._unsent.popleft()


def wait(mailboxes: Iterable[Mailbox], seconds: float) -> None:
    """Sleep until one of these has something to receive, or has room for what is unsent."""
    events = select.poll()
    for mailbox in mailboxes:
        if not mailbox.ended:
            mailbox._flush()
            events.register(mailbox, select.POLLIN | select.POLLOUT * bool(mailbox._unsent))
    events.poll(1000 * seconds)
