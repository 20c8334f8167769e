"""Keeps the threads of torch, OpenMP and BLAS off the workers' cores while a collector runs.

By default each starts a thread per core. A parallel operation then waits for a thread that is not
running, and its threads go on polling after it, on the cores that the envs need.
"""

cimport cython
from libc.stdint cimport uintptr_t

import ctypes
import sys
from time import perf_counter

from threadpoolctl import ThreadpoolController

from rollout._collect.thread_search import ThreadSearch
from rollout._os.cpus import usable_cpus

cdef double WINDOW_SECONDS = 0.1
cdef int WINDOW_BATCHES = 4

cdef bint shared_in_use = False  # BLAS has one count for the process, so one collector sets it
cdef dict modules = sys.modules
cdef Py_ssize_t searched_modules = 0
cdef tuple found_pools


@cython.final
cdef class ThreadLimit:
    """Inside it, no thread pool is larger than the search allows, nor than it was.

    Args:
        cpus: Those that the process can use.
        workers: Each is taken to need one.
        repeatable: The limit never changes, since rounding can depend on the count of threads.
    """

    def __init__(self, cpus, workers, repeatable):
        free = max(1, cpus - workers)
        self.search = ThreadSearch(free, free if repeatable else cpus)
        self.limit, self.lowered = self.search.threads, []

    @classmethod
    def beside(cls, pool):
        workers = 0 if pool.core.settings.inline else pool.num_workers
        return cls(usable_cpus(), workers, pool.core.scheduler.sizer.ordered)

    def __enter__(self):
        global shared_in_use
        self.owns_shared, shared_in_use = not shared_in_use, True
        self.lower()
        self.start += <double>perf_counter() - self.left  # leaves out the time between calls

    def __exit__(self, kind=None, error=None, traceback=None):
        global shared_in_use
        self.left = perf_counter()
        self.restore()
        if self.owns_shared:
            shared_in_use = False

    cpdef count(self, Py_ssize_t rows):
        """Note a batch that the policy has answered."""
        self.rows += rows
        self.batches += 1
        if self.batches % WINDOW_BATCHES:
            return
        cdef double seconds = <double>perf_counter() - self.start
        if seconds >= WINDOW_SECONDS:
            self.search.observe(self.rows / seconds, seconds / self.batches)
            self.limit = self.search.threads
            self.restore()
            self.lower()  # also those that the policy has loaded since
            self.rows, self.batches, self.start = 0, 0, perf_counter()

    cdef int lower(self) except -1:
        cdef ThreadPool pool
        cdef int threads
        for pool in <list>thread_pools()[self.owns_shared]:
            threads = pool.size()
            if threads > self.limit:
                self.lowered.append((pool, threads))
                pool.resize(self.limit)
        return 0

    cdef int restore(self) except -1:
        cdef ThreadPool pool
        while self.lowered:
            pool, threads = <tuple>self.lowered.pop()
            pool.resize(threads)
        return 0


@cython.internal
cdef class ThreadPool:
    """That of torch, or of one of threadpoolctl's controllers."""

    cdef object library

    def __cinit__(self, library, *_):
        self.library = library

    cdef int size(self) except? -1:
        return self.library.get_num_threads() or 0

    cdef int resize(self, int threads) except -1:
        self.library.set_num_threads(threads)
        return 0


@cython.final
@cython.internal
cdef class DirectPool(ThreadPool):
    """Calls the library's own functions. Through its controller, that takes microseconds."""

    cdef int (*getter)() noexcept
    cdef void (*setter)(int) noexcept

    def __cinit__(self, library, getter, setter):
        self.getter = <int (*)() noexcept>address_of(getattr(library.dynlib, getter))
        self.setter = <void (*)(int) noexcept>address_of(getattr(library.dynlib, setter))

    cdef int size(self) except? -1:
        return self.getter()

    cdef int resize(self, int threads) except -1:
        self.setter(threads)
        return 0


cdef uintptr_t address_of(function) except 0:
    return ctypes.cast(function, ctypes.c_void_p).value


cdef ThreadPool pool_of(library):
    if library.internal_api == "openblas" and library.threading_layer != "openmp":
        for getter in library.check_symbols:
            if hasattr(library.dynlib, getter):
                return DirectPool(library, getter, getter.replace("_get_", "_set_"))
    if library.internal_api == "openmp" and hasattr(library.dynlib, "omp_set_num_threads"):
        return DirectPool(library, "omp_get_max_threads", "omp_set_num_threads")
    return ThreadPool(library)


cdef tuple thread_pools():
    """Those with a count for each thread, and all. The search takes milliseconds, so it is
    repeated only after an import. Torch is first: it sets its OpenMP, and an MKL that is hidden.
    """
    global found_pools, searched_modules
    cdef Py_ssize_t imported = len(modules)
    if imported != searched_modules:
        torch = modules.get("torch")
        first = [ThreadPool(torch)] if hasattr(torch, "get_num_threads") else []
        libraries = ThreadpoolController().lib_controllers
        openmp = [pool_of(each) for each in libraries if each.user_api == "openmp"]
        found_pools = first + openmp, first + [pool_of(each) for each in libraries]
        searched_modules = imported
    return found_pools
