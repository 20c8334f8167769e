cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Pace:
    cdef public Py_ssize_t fixed  # the user's minimum, or 0 for automatic
    cdef public Py_ssize_t groups, workers
    cdef public bint ordered
    cdef double step_ns  # a typical process step
    cdef double away_ns  # the caller's typical time between batches
    cdef int64_t delivered_at, asked_at
    cdef readonly int64_t batches, rows, process_steps, waiting_ns, caller_ns

    cdef void ask(self, int64_t now) noexcept
    cdef void deliver(self, Py_ssize_t process_steps, Py_ssize_t rows) noexcept
    cdef void land(self, double busy_ns) noexcept
    cpdef Py_ssize_t minimum(self) noexcept
    cdef int64_t patience_ends(self) noexcept
    cdef int64_t spin_ns(self) noexcept
