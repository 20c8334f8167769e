cimport cython
from libc.stdint cimport int32_t, int64_t

from rollout._bytes cimport Buffer


@cython.final
cdef class Places:
    cdef Buffer owners  # by place, the life whose state it holds, or -1

    cdef int64_t of(self, int32_t seat, int64_t life, int64_t step) noexcept
