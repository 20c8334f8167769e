cimport cython
from libc.stdint cimport int32_t, int64_t

from rollout._codec.buffer cimport Buffer


@cython.final
cdef class StateIndex:
    cdef Buffer owners  # by place, the life whose state it holds, or -1

    cdef int64_t of(self, int32_t agent_index, int64_t life, int64_t step) noexcept
