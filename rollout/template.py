"""Starts many workers by forking one clean interpreter; `template_main` is the other side.

They then import NumPy and Gymnasium once, and have one address layout, so that those who share a
core do not spoil each other's branch prediction. The caller adopts each as its own child, and the
template ends before any env is stepped.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator

from rollout import children
from rollout._system import adopt_orphans
from rollout.errors import WorkerDied
from rollout.interrupts import Deferral

PID_BYTES = 8
_PATIENCE_SECONDS = 30.0
_adopting = threading.Lock()  # the setting is one for all threads
os.register_at_fork(
    before=_adopting.acquire, after_in_parent=_adopting.release, after_in_child=_adopting.release
)


class Template:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs:
                self._pid = children.spawn("rollout.template_main", [theirs.fileno()])
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(_PATIENCE_SECONDS)

    def works(self) -> bool:
        """Wait for its imports. If they fail or hang, workers that start alone will tell why."""
        try:
            with _adoption():  # a sandbox may refuse it
                pass
            return bool(self._socket.recv(1))
        except OSError:
            return False

    def fork(self, descriptors: list[int]) -> int:
        """The id of a new worker with these descriptors, which is a child of this process."""
        try:
            with _adoption():
                socket.send_fds(self._socket, [b"?"], descriptors)
                pid = int.from_bytes(self._reply(PID_BYTES), sys.byteorder)
                self._reply(1)  # its parent has ended
            os.setpgid(pid, pid)  # which also tells it to go on
        except OSError as error:
            raise WorkerDied(f"a worker could not be forked: {error}", phase="build") from error
        return pid

    def close(self) -> None:
        self._socket.close()
        children.reap(self._pid)
        with contextlib.suppress(ChildProcessError):  # one that was adopted, but not let go on
            os.waitpid(-self._pid, 0)

    def _reply(self, size: int) -> bytes:
        if not (reply := self._socket.recv(size)):
            raise ConnectionError("the process that forks them has ended")
        return reply


@contextlib.contextmanager
def template_if(wanted: bool) -> Iterator[Template | None]:
    template = None
    try:
        if wanted:
            with Deferral():
                template = Template()
        yield template if template and template.works() else None
    finally:
        if template:
            with Deferral():
                template.close()


@contextlib.contextmanager
def _adoption() -> Iterator[None]:
    with Deferral(), _adopting:
        before = adopt_orphans(True)
        try:
            yield
        finally:
            adopt_orphans(before)
