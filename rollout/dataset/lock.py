"""Lets one writer at a time into a folder, also where the file system has no `flock`.

Each writer leaves an empty *marker* file, whose name says which process it is, and touches it for
as long as it writes. A marker whose writer has died is removed by the next one.
"""

import hashlib
import io
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from rollout._os import files, fstat, register_at_fork, utime
from rollout._os.backend import processes
from rollout.dataset.errors import DatasetError

NAME = "dataset.lock"
TOUCH_SECONDS = 1.0
# A writer on another machine counts as dead once its marker has been still for this long.
SILENCE_SECONDS = 30.0
# If it had `flock` and so do we, it can be alive only where each machine has locks of its own.
FLOCKED_SILENCE_SECONDS = 3.0


class Lock(io.FileIO):
    """The open lock file. The folder is this writer's until it is closed, or the writer dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._flocked = False
        self._marker: Path | None = None
        self._released = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder / NAME, "ab")
        _open.add(self)
        try:
            self._flocked = files.flock(self)
            threading.Thread(
                target=self._touch, args=[self._mark()], name="rollout-lock", daemon=True
            ).start()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise self._refusal() from None
            raise

    def close(self) -> None:
        if self.closed:
            return
        self._released.set()
        try:
            if self._marker:
                self._marker.unlink(missing_ok=True)
            if self._flocked:  # closing is not enough while a new child has yet to exec
                files.unlock(self)
        finally:
            super().close()

    def _mark(self) -> Path:
        """Writers that come at once see each other's markers, take theirs back and try again."""
        kind, pid = "flock" if self._flocked else "plain", os.getpid()
        owner = f"{kind}-{_machine(self._folder)}-{pid}-{processes.start_time(pid)}"
        while True:
            for other in self._markers():
                if self._is_alive(other):
                    raise self._refusal()
                other.unlink(missing_ok=True)
            self._marker = self._folder / f"{NAME}-{owner}-{secrets.token_hex(4)}"
            self._marker.touch(exist_ok=False)
            if self._markers() == [self._marker]:
                return self._marker
            self._marker.unlink(missing_ok=True)

    def _markers(self) -> list[Path]:
        return list(self._folder.glob(NAME + "-*" * 5))

    def _is_alive(self, marker: Path) -> bool:
        _, kind, machine, pid, started = marker.name.split("-")[:5]
        flocked = self._flocked and kind == "flock"
        if machine == _machine(self._folder):
            return not flocked and processes.start_time(int(pid)) == started
        return _is_touched_within(marker, FLOCKED_SILENCE_SECONDS if flocked else SILENCE_SECONDS)

    def _touch(self, marker: Path) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            with suppress(OSError):  # if the folder is lost, the next write says so
                utime(marker)

    def _refusal(self) -> DatasetError:
        return DatasetError(f"another run is writing the dataset in {self._folder}")


def _machine(folder: Path) -> str:
    """Equal for processes that see each other, and have the folder, not a copy of it."""
    try:
        place = *processes.pid_scope(), folder.stat().st_ino
    except OSError:  # a sandbox that hides them is like no other
        return secrets.token_hex(8)
    return hashlib.sha256(repr(place).encode()).hexdigest()[:16]


def _is_touched_within(marker: Path, seconds: float) -> bool:
    """Watches for a change, since the clocks of two machines may disagree."""
    deadline, times = time.monotonic() + seconds, set()
    with suppress(FileNotFoundError):
        while True:
            is_last_look = time.monotonic() > deadline
            with marker.open() as stream:  # opening gets past NFS's cache of attributes
                times.add(fstat(stream.fileno()).st_mtime_ns)
            if len(times) > 1 or is_last_look:
                break
            time.sleep(TOUCH_SECONDS / 4)
    return len(times) > 1


def _drop_inherited_locks() -> None:
    """Or a fork that outlives a killed run would keep it from being resumed."""
    for lock in _open:
        io.FileIO.close(lock)


_open: WeakSet[Lock] = WeakSet()
register_at_fork(after_in_child=_drop_inherited_locks)
