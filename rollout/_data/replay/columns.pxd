cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t


cdef enum Side:
    OBS, NEXT_OBS


cdef struct Neighbours:  # the slots of stored rows that a new row may share data with, or -1
    int64_t before  # in its life
    int64_t after
    int64_t latest  # of its env
    bint before_fits  # it is known that its successor is the new row's observation


@cython.final
@cython.no_gc
cdef class Incoming:
    cdef Column column
    cdef cnp.ndarray values
    cdef cnp.ndarray inner, tails  # hold the successors
    cdef cnp.ndarray places  # of each row's successor: `i` for `inner[i]`, `~i` for `tails[i]`
    cdef Py_ssize_t rows, row_bytes
    cdef int axis  # along which the frames are stacked

    cdef inline char* at(self, Py_ssize_t row, Side side) noexcept:
        if side == OBS:
            return cnp.PyArray_BYTES(self.values) + row * self.row_bytes
        cdef int64_t place = (<int64_t*>cnp.PyArray_DATA(self.places))[row]
        if place >= 0:
            return cnp.PyArray_BYTES(self.inner) + place * self.row_bytes
        return cnp.PyArray_BYTES(self.tails) + ~place * self.row_bytes


cdef class Column:
    cdef readonly str name
    cdef readonly object empty  # no rows of what it holds
    cdef Py_ssize_t capacity

    cdef int reserve(self, Py_ssize_t rows) except -1
    cdef bint holds(self, int64_t slot, Side side, Incoming new, Py_ssize_t row) noexcept
    cdef void put(self, int64_t slot, Incoming new, Py_ssize_t row, Neighbours near) noexcept
    cdef tuple take(self, const int64_t* firsts, const int64_t* lasts, Py_ssize_t count)


cdef class Arrays(Column):
    cdef Py_ssize_t row_bytes
    cdef list spares

    cdef cnp.ndarray checked(self, array, Side side=*)
    cdef cnp.ndarray new_rows(self, Py_ssize_t count)


cdef Incoming incoming(Column column, Py_ssize_t rows, Py_ssize_t row_bytes, tuple arrays)


cdef inline Side other(Side side) noexcept:
    return OBS if side == NEXT_OBS else NEXT_OBS
