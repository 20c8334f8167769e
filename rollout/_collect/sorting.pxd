cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rollout._codec.buffer cimport Buffer
from rollout._collect.store cimport Step, Store


@cython.final
cdef class Sorted:
    cdef Store store
    cdef Py_ssize_t rows
    cdef int64_t origin
    cdef cnp.ndarray order  # by row, its step; then come the steps that got no outcome
    cdef Buffer numbers  # holds the next two
    cdef int64_t* row_of  # by step
    cdef int64_t* last  # the rows that have no next one
    cdef cnp.ndarray tail_order  # the store's tails of those
    cdef object kept_obs
    cdef readonly object tail_obs

    cdef inline Step* step(self, Py_ssize_t row) noexcept
    cdef rollout(self)
    cdef int build_all(self, data) except -1
    cpdef column(self, str name)
    cdef cnp.ndarray blank(self, tuple field)
    cdef int fill(self, column, tuple field, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef cnp.ndarray outcomes(self)
    cdef joined(self, list parts)
    cpdef origins(self, Py_ssize_t count)
    cdef successors(self)
    cdef global_states(self)
