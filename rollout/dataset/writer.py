"""`Writer`: checks rollouts, and leaves compressing and writing them to a thread."""

import atexit
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from operator import is_
from pathlib import Path
from typing import Any

import msgspec

from rollout._data.transitions import Rollout
from rollout._os.files import allocate
from rollout._os.interrupts import Deferral
from rollout.dataset import claim, manifest, spaces
from rollout.dataset.errors import DatasetError
from rollout.dataset.lock import Lock
from rollout.dataset.manifest import Role
from rollout.dataset.tables import Snapshot
from rollout.dataset.values import Encoder, is_text

COMMIT_SECONDS = 1.0
# `write` waits while more than either is queued, which bounds both memory and what a crash loses.
QUEUE_BYTES = 1 << 26
QUEUE_LENGTH = 32
RESERVE_BYTES = 1 << 20  # kept in the lock file, and spent on a last commit when the disk is full

Write = list[tuple[Role, Snapshot]]
Spaces = tuple[Any, ...]  # as in _SPACE_KEYS
_SPACE_KEYS = ("observation_space", "action_space", "state_space")


class Writer:
    """Stores rollouts in the folder `path`; see docs/datasets.md.

    Args:
        path: It is created if need be. A dataset that is already there is never overwritten.
        config: Plain data that says how the rollouts were made. It is stored with them.
        resume: Add to the dataset at `path` if there is one, provided that `config` matches.

    Attributes:
        run_number: 0 for a new dataset, and higher at each resume. Derive fresh seeds from it.

    Raises:
        DatasetError: `path` is taken, in use or not writable, or its config differs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> None:
        if not isinstance(config, Mapping | None):
            raise TypeError(f"expected the config to be a dict, found {type(config).__name__}")
        self.path = Path(path).absolute()
        try:
            with ExitStack() as undo:
                self._lock = undo.enter_context(Lock(self.path))
                self._store = claim.begin_run(self.path, _plain(dict(config or {})), resume)
                undo.pop_all()
        except OSError as error:
            raise DatasetError(f"cannot write a dataset in {self.path}: {error}") from error
        with suppress(OSError):  # a disk that is nearly full is still worth writing to
            reserve = min(RESERVE_BYTES, shutil.disk_usage(self.path).free // 8)
            allocate(self._lock.fileno(), 0, reserve)
        self.run_number = len(self._store.manifest.runs) - 1
        self._rows = self._store.committed_rows
        self._roles = {role.name: role for role in self._store.manifest.roles}
        self._checked: dict[str | None, Spaces] = {}  # the latest spaces, by role
        self._queue: deque[Write] = deque()
        self._changed = threading.Condition()
        self._closing = self._abandoned = False
        self._failure: BaseException | None = None
        self._failure_reported = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._work, name="rollout-writer", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def rows(self) -> int:
        """The transitions of all runs, with those still queued unless writing has failed."""
        return self._store.committed_rows if self._failure else self._rows

    def write(
        self,
        data: Rollout | Mapping[str, Rollout],
        observation_space: Any,
        action_space: Any,
        state_space: Any = None,
        *,
        copy: bool = True,
    ) -> None:
        """Store a rollout, or a dict of them by role; the spaces are then dicts by role too.

        `state_space` is that of the global states, if there are any.
        The caller may change `data` afterwards, unless `copy` is false.

        A thread compresses and writes it. The call waits while 64 MiB or 32 writes are queued.

        Raises:
            DatasetError: The roles or spaces are not those stored, the writer is closed, or an
                earlier write has failed.
        """
        with Deferral(), self._changed:  # Ctrl-C takes effect once the data is queued
            self._changed.wait_for(self._has_room)
            self._raise_failure()
            if self._closing or os.getpid() != self._pid:
                raise DatasetError(f"the writer of {self.path} is closed")
            given = _by_role(data, observation_space, action_space, state_space)
            write = [(self._role(name, own), Snapshot(part, copy)) for name, part, own in given]
            for (role, snapshot), (_, _, own) in zip(write, given, strict=True):
                self._roles[role.name], self._checked[role.name] = role, own
                self._rows += snapshot.rows
            if write:
                self._queue.append(write)
                self._changed.notify_all()

    def close(self) -> None:
        """Wait until everything is on disk. It raises an error that `write` has not yet raised.

        Leaving a `with` block calls it, and so does the interpreter's exit.
        """
        if os.getpid() != self._pid:  # a forked child has neither the thread nor the lock
            return
        with Deferral():
            with self._changed:
                self._closing = True
                self._changed.notify_all()
            self._thread.join()
            atexit.unregister(self.close)
            if not self._lock.closed:
                with self._lock:
                    self._lock.truncate(0)
            if not self._failure_reported:
                self._raise_failure()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A first run that fails before its first write must not stand in the way of the next try.
        self._abandoned = kind is not None and self.run_number == 0 and not self._roles
        self.close()

    def _has_room(self) -> bool:
        queued = sum(snapshot.nbytes for write in self._queue for _, snapshot in write)
        return queued < QUEUE_BYTES and len(self._queue) < QUEUE_LENGTH

    def _role(self, name: str | None, own: Spaces) -> Role:
        checked = self._checked.get(name)
        if checked and all(map(is_, checked, own)):
            return self._roles[name]
        if self._roles and (name is None) != (None in self._roles):
            expected = "a dict of rollouts by role" if name is None else "a Rollout without roles"
            raise DatasetError(f"expected {expected}, as {self.path} holds so far")
        given = Role(name, *(_plain(spaces.describe(space)) for space in own))
        role = self._roles.get(name, given)
        for key in _SPACE_KEYS:
            for where, stored, found in claim.differences(
                getattr(role, key), getattr(given, key), key
            ):
                whose = "" if name is None else f" for role {name!r}"
                raise DatasetError(
                    f"{self.path} has a different {where}{whose}: expected {stored}, found {found}"
                )
        return role

    def _raise_failure(self) -> None:
        if self._failure is not None:
            self._failure_reported = True
            raise DatasetError(
                f"writing to {self.path} failed: {self._failure}; "
                f"the dataset holds {self.rows:,} transitions and can be resumed"
            ) from self._failure

    def _work(self) -> None:
        try:
            self._drain()
            self._store.finish()
            if self._abandoned:
                (self.path / manifest.NAME).unlink()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._queue.clear()
                self._changed.notify_all()

    def _drain(self) -> None:
        due: float | None = None  # when the oldest uncommitted write must be committed
        warned: set[tuple[str, str]] = set()
        while True:
            with self._changed:
                timeout = None if due is None else due - time.monotonic()
                self._changed.wait_for(lambda: self._queue or self._closing, timeout)
                if self._closing and not self._queue:
                    return
            if self._queue:
                self._append(self._queue[0], warned)
                due = due or time.monotonic() + COMMIT_SECONDS
                with self._changed:
                    self._queue.popleft()
                    self._changed.notify_all()
            if self._store.part_is_full:
                self._store.finish()
                due = None
            elif due is not None and time.monotonic() >= due:
                self._store.commit()
                due = None

    def _append(self, write: Write, warned: set[tuple[str, str]]) -> None:
        try:
            self._store.append(write)
            for _, snapshot in write:
                snapshot.warn(warned)
        except Exception:
            # The earlier writes are whole, so save them. A failed commit gets no such second try:
            # after fsync has failed once, its success proves nothing.
            with suppress(OSError):
                self._lock.truncate(0)
                self._store.finish()
                self._store.sweep()
            raise


def _plain(value: Any) -> Any:
    """As it will be read back from the manifest."""
    return msgspec.json.decode(msgspec.json.encode(Encoder(lambda _: None)(value)))


def _by_role(data: Any, *given: Any) -> list[tuple[str | None, Rollout, Spaces]]:
    if isinstance(data, Rollout):
        return [(None, data, given)]
    if not isinstance(data, Mapping) or not all(
        is_text(role) and isinstance(part, Rollout) for role, part in data.items()
    ):
        raise TypeError(f"expected a Rollout or a dict of them by role, found {data!r:.200}")
    if given[2] is None:
        given = (*given[:2], dict.fromkeys(data))
    for by_role in given:
        if not isinstance(by_role, Mapping) or not all(role in by_role.keys() for role in data):  # noqa: SIM118
            raise TypeError(f"expected spaces for the roles {list(data)}, found {by_role!r:.200}")
    return [(role, part, tuple(each[role] for each in given)) for role, part in data.items()]
