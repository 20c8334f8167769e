cimport cython
from cpython.object cimport PyObject

from rollout._bytes cimport Buffer
from rollout._layout cimport Column, Layout
from rollout._record cimport Item, Record


cdef struct Row:
    PyObject* record
    Item* item


@cython.final
cdef class Rows(Buffer):
    cdef Layout layout
    cdef list records  # keeps the rows' records alive
    cdef Py_ssize_t count

    cdef int add(self, Record record, Item* item) except -1
    cdef Row* row(self, Py_ssize_t index) noexcept
    cpdef observations(self)


cdef Rows new_rows(Layout layout, Py_ssize_t expected)
cdef int read_observation(Row* row, Column column) except -1
