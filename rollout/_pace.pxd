cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Pace:
    cdef public Py_ssize_t fixed  # the user's minimum, or 0 for automatic
    cdef public Py_ssize_t groups, workers, cpus
    cdef public bint ordered
    cdef double step_ns  # a typical process step
    cdef double away_ns  # the caller's typical time between batches
    cdef double away_cpu_ns  # and how much of that it spends on a CPU
    cdef int64_t delivered_at, delivered_cpu, asked_at
    cdef readonly int64_t batches, rows, waiting_ns, caller_ns

    cdef void ask(self, int64_t now) noexcept
    cdef void deliver(self, Py_ssize_t rows) noexcept
    cdef void land(self, double busy_ns) noexcept
    cpdef double round_ns(self) noexcept
    cdef bint prefers_lock_step(self) noexcept
    cpdef Py_ssize_t minimum(self) noexcept
    cdef int64_t patience_ends(self) noexcept
    cdef int64_t spin_ns(self) noexcept
