"""Runs an actor's calls on one thread, and gets at its rows when a policy hangs there."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any

from rollout._data.batch import Batch
from rollout._pool.pool import Pool

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # for one batch, once the call has been halted


class Halted(Exception):
    pass


class CallThread:
    """Whoever has the lock may use the collector. The thread lets go of it while in the policy.

    A policy that is given up on counts as interrupted: should it return, its actions are dropped.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]
        self._queue = SimpleQueue()
        self._lock = threading.Lock()
        self._deciding: tuple[Pool, float] | None = None  # and since when
        self._given_up = False

    def serve(self) -> None:
        """Be the thread, until `stop`."""
        while task := self._queue.get():
            self._perform(*task)
            del task  # its result may be large

    def stop(self) -> None:
        self._queue.put(None)

    def submit(self, work: Callable[[], Any]) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        self._queue.put((work, future))
        return future

    def run(self, work: Callable[[], Any], halted: Callable[[], bool] = lambda: False) -> Any:
        """Raises `Halted` if `halted()` holds and the policy does not return."""
        future = self.submit(work)
        while not futures.wait([future], _POLL_SECONDS).done:
            if halted() and self._give_up():
                future.cancel()  # if it is still queued behind the call that hangs
                raise Halted
        return future.result()

    def run_past_policy(self, work: Callable[[], Any]) -> Any:
        """For work that needs no policy, and so does not wait for one that was given up on."""
        with self._lock:
            if self._given_up:
                return work()
        return self.run(work)

    def decide(self, policy: Callable[[Batch], Any], batch: Batch, pool: Pool) -> Any:
        self._deciding = pool, time.monotonic()
        self._lock.release()
        try:
            return policy(batch)
        finally:
            self._lock.acquire()
            self._deciding = None
            if self._given_up:
                self._given_up = False
                pool.core.scheduler.busy = True
                raise Halted

    def _perform(self, work: Callable[[], Any], future: futures.Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                with self._lock:
                    result = work()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

    def _give_up(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._deciding is not None and not self._given_up:
                pool, since = self._deciding
                if time.monotonic() - since > _GRACE_SECONDS:
                    pool.core.scheduler.busy = False  # or it would refuse other threads
                    self._given_up = True
            return self._given_up
        finally:
            self._lock.release()
