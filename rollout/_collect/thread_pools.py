"""Keeps the threads of torch, OpenMP and BLAS off the workers' cores while a collector runs.

By default each starts a thread per core. A parallel operation then waits for a thread that is not
running, and its threads go on polling after it, on the cores that the envs need.
"""

import math
import sys
import threading
from functools import lru_cache
from time import perf_counter
from typing import Any

from threadpoolctl import ThreadpoolController

from rollout._os.cpus import usable_cpus
from rollout._pool.pool import Pool

_WINDOW_SECONDS = 0.1
_WINDOW_BATCHES = 4
_QUICK_BATCH_SECONDS = 1e-3  # too little work for more threads to help
_GAIN = 1.1  # that more threads must bring
_MOST_PATIENCE = 64  # windows between trials

_shared_counts = threading.Lock()  # BLAS has one count for the process, so one collector sets it


class ThreadSearch:
    """Finds the best count by trial. A large network leaves the workers' cores idle after all."""

    def __init__(self, least: int, most: int) -> None:
        self.threads = self._best = self._least = least
        self._most = most
        self._best_rate = 0.0
        self._upwards = True
        self._wait = self._patience = 1

    def observe(self, rate: float, batch_seconds: float) -> None:
        """Take the rows per second of a window on `threads`, and choose those for the next."""
        if self.threads != self._best:
            gain = _GAIN if self._upwards else 1 / _GAIN
            if rate > gain * self._best_rate:
                self._best, self._patience = self.threads, 1
            else:
                self._upwards = not self._upwards
                self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self.threads = self._best
            self._wait = math.ceil(self._patience * max(1, self._best_rate / rate))  # by its cost
        elif self._best > self._least or batch_seconds > _QUICK_BATCH_SECONDS:
            self._best_rate, self._wait = rate, self._wait - 1
            if self._wait <= 0:
                self._upwards = self._best < self._most and (
                    self._upwards or self._best == self._least
                )
                step = 2 * self._best if self._upwards else self._best // 2
                self.threads = min(max(step, self._least), self._most)


class ThreadLimit:
    """Inside it, no thread pool is larger than the search allows, nor than it was.

    Args:
        cpus: Those that the process can use.
        workers: Each is taken to need one.
        repeatable: The limit never changes, since rounding can depend on the count of threads.
    """

    def __init__(self, cpus: int, workers: int, repeatable: bool) -> None:
        free = max(1, cpus - workers)
        self._search = ThreadSearch(free, free if repeatable else cpus)
        self._lowered: list[tuple[Any, int]] = []
        self._owns_shared = False
        self._rows = self._batches = 0
        self._start = self._left = 0.0

    @classmethod
    def beside(cls, pool: Pool) -> "ThreadLimit":
        workers = 0 if pool.core.settings.inline else pool.num_workers
        return cls(usable_cpus(), workers, pool.core.scheduler.sizer.ordered)

    def __enter__(self) -> None:
        self._owns_shared = _shared_counts.acquire(blocking=False)
        self._lower()
        self._start += perf_counter() - self._left  # a window leaves out the time between calls

    def __exit__(self, *_: object) -> None:
        self._left = perf_counter()
        self._restore()
        if self._owns_shared:
            _shared_counts.release()

    def count(self, rows: int) -> None:
        """Note a batch that the policy has answered."""
        self._rows += rows
        self._batches += 1
        if self._batches % _WINDOW_BATCHES:
            return
        if (seconds := perf_counter() - self._start) >= _WINDOW_SECONDS:
            self._search.observe(self._rows / seconds, seconds / self._batches)
            self._restore()
            self._lower()  # also those that the policy has loaded since
            self._rows, self._batches, self._start = 0, 0, perf_counter()

    def _lower(self) -> None:
        limit = self._search.threads
        for pool in _pools(len(sys.modules))[self._owns_shared]:
            if (threads := pool.get_num_threads() or 0) > limit:
                self._lowered.append((pool, threads))
                pool.set_num_threads(limit)

    def _restore(self) -> None:
        while self._lowered:
            pool, threads = self._lowered.pop()
            pool.set_num_threads(threads)
            # Or threadpoolctl 3.8 would ignore what other threads ask of OpenBLAS from now on.
            if release := getattr(type(pool), "clear_controlling_thread", None):
                release()


@lru_cache(maxsize=1)
def _pools(modules: int) -> tuple[list[Any], list[Any]]:
    """Those with a count for each thread, and all. The search takes milliseconds, so it is
    repeated only after an import. Torch is first: it sets its OpenMP, and an MKL that is hidden.
    """
    torch = [sys.modules["torch"]] if hasattr(sys.modules.get("torch"), "get_num_threads") else []
    pools = ThreadpoolController().lib_controllers
    return torch + [pool for pool in pools if pool.user_api == "openmp"], torch + pools
