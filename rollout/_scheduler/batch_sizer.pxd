cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class BatchSizer:
    cdef public Py_ssize_t fixed  # the user's minimum, or 0 for automatic
    cdef public Py_ssize_t groups, workers, cpus
    cdef public bint ordered
    cdef public bint shared  # other parts of the run use the same CPUs, so workers are not placed
    cdef public bint crowded  # and keep them all busy, so polling would only take their time
    cdef double step_ns  # a typical process step
    cdef double scatter_ns  # and how far from that they usually are
    cdef double away_ns  # the caller's typical time from a batch to its actions
    cdef double batch_cpu_ns  # its time on a CPU from a batch until it asks for the next
    cdef double gather_ns  # its time to put one process step into a batch
    cdef double copy_ns  # what it would take to copy the frames of one out of their block
    cdef int64_t asked_at, gathered_at, delivered_at, delivered_cpu
    cdef bint answered
    cdef readonly int64_t batches, rows, waiting_ns, caller_ns

    cdef void ask(self, int64_t now) noexcept
    cdef void deliver(self, Py_ssize_t process_steps, Py_ssize_t rows) noexcept
    cdef void answer(self, int64_t now) noexcept
    cdef void land(self, double busy_ns, size_t frame_bytes, int groups) noexcept
    cpdef double round_ns(self) noexcept
    cdef double call_ns(self) noexcept
    cdef bint prefers_lock_step(self) noexcept
    cdef bint gathers_all(self, bint asked_for_all) noexcept
    cdef bint prefers_views(self) noexcept
    cpdef bint caller_needs_a_cpu(self) noexcept
    cpdef int64_t worker_spin_ns(self) noexcept
    cpdef Py_ssize_t minimum(self) noexcept
    cdef int64_t patience_ends(self) noexcept
    cdef int64_t spin_ns(self) noexcept
