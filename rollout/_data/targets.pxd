cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint16_t, uint32_t

from rollout._codec.buffer cimport Buffer
from rollout._codec.frames cimport Frames
from rollout._data.frame_blocks cimport Block, Blocks, Hold
from rollout._protocol.record cimport Item


cdef struct Target:  # a row of a block, set aside for an agent's next observation
    PyObject* block
    int32_t row
    uint16_t role


@cython.final
@cython.no_gc
cdef class Targets:
    cdef Buffer targets
    cdef list blocks  # keeps them alive
    cdef uint32_t count
    cdef size_t frame_bytes

    cdef int add(self, Block block, Py_ssize_t row, uint16_t role) except -1
    cdef bint follows(self, Targets earlier) noexcept

    cdef inline Target* numbered(self, uint32_t number) noexcept:
        return <Target*>self.targets.data + number - 1


cdef class Planner:
    cdef Hold hold  # of the block that it plans, or None

    cdef Py_ssize_t promise(self, Item* acting) except -2


@cython.final
@cython.no_gc
cdef class Placement:
    cdef Blocks batch_blocks, rollout_blocks
    cdef Hold current  # the block of batches that is being handed out
    cdef Py_ssize_t used, capacity
    cdef PyObject* planner  # which clears this before it goes
    cdef bint plans_fit  # the last rollout's rows were where they had been expected

    cdef int assign(self, Item* acting, Py_ssize_t rows_left, Targets targets) except -1
    cpdef close(self)


cdef Placement new_placement(Frames frames)
