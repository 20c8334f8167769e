cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t

from rollout._codec.frames cimport Frame, Frames
from rollout._os.memory_files cimport MemoryFile, View


cdef class Blocks


@cython.final
@cython.no_gc
cdef class Block:
    cdef Frames frames
    cdef MemoryFile file
    cdef Blocks owner  # None once it is sealed
    cdef Py_ssize_t capacity, held
    cdef int32_t* holds  # by row

    cdef void hold(self, Py_ssize_t first, Py_ssize_t stop) noexcept
    cdef void release(self, Py_ssize_t first, Py_ssize_t stop) noexcept
    cdef void discard_unheld(self, Py_ssize_t first, Py_ssize_t stop) noexcept
    cdef cnp.ndarray shared(self, Frame frame, Py_ssize_t rows)
    cdef cnp.ndarray view(self, Frame frame, Py_ssize_t first, Py_ssize_t stop)

    cdef inline char* address(self, Frame frame, Py_ssize_t row) noexcept:
        return self.file.data + frame.offset(self.capacity, row)


@cython.final
@cython.no_gc
cdef class Hold:
    cdef Block block
    cdef Py_ssize_t first, stop
    cdef Frame frame  # where an array of it has this as its base
    cdef View view


@cython.final
@cython.no_gc
cdef class Blocks:
    cdef Frames frames
    cdef list blocks  # the least recently taken first
    cdef bint closed

    cdef Hold take(self, Py_ssize_t rows)
    cdef int seal_old(self) except -1
    cdef int limit_spares(self) except -1
    cdef int seal(self, Py_ssize_t index) except -1
    cdef int close(self) except -1
