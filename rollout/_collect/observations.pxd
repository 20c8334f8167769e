cimport numpy as cnp

from rollout._codec.layout cimport Column
from rollout._data.rows cimport Row, RowFormat
from rollout._data.targets cimport Planner


cdef class Observations(Planner):
    cdef Column column

    cdef int add(self, Row* row) except -1
    cdef finish(self, cnp.ndarray order, Py_ssize_t rows)


cdef Observations in_any_order(RowFormat format, Py_ssize_t expected)
cdef Observations in_rounds(RowFormat format, Py_ssize_t expected, Py_ssize_t lives)
