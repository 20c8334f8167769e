cimport numpy as cnp

from rollout._codec.layout cimport Column, Layout
from rollout._data.rows cimport Row


cdef class Observations:
    cdef Column column

    cdef int add(self, Row* row) except -1
    cdef finish(self, cnp.ndarray order, Py_ssize_t rows)


cdef Observations in_any_order(Layout layout, Py_ssize_t expected)
cdef Observations in_rounds(Layout layout, Py_ssize_t expected, Py_ssize_t lives)
