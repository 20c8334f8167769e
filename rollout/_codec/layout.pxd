cimport numpy as cnp

from rollout._codec.buffer cimport Cursor, Writer


cdef class Column:
    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1
    cpdef finish(self)


cdef class Layout:
    cdef readonly size_t least_bytes  # of one row
    cdef tuple arguments

    cdef int pack(self, value, Writer out) except -1
    cdef unpack(self, Cursor* cursor)
    cpdef conform(self, batch, Py_ssize_t rows)
    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1
    cpdef Column column(self, Py_ssize_t expected_rows)


cdef class Tensor(Layout):
    cdef cnp.dtype dtype
    cdef int type_number, ndim
    cdef tuple shape
    cdef cnp.npy_intp dims[33]  # dims[0] is scratch space for a number of rows
    cdef Py_ssize_t cells
    cdef bint lenient  # a float dtype may round integers
    cdef bint scalar  # rows reach the env as NumPy scalars
    cdef list scalars  # ready-made, for a small range that starts at 0
    cdef cnp.ndarray low, high  # the range of a discrete action, or None

    cdef bint has_shape(self, cnp.ndarray array, int leading) noexcept
    cdef cnp.ndarray as_row(self, value)
    cdef bint narrows(self, cnp.ndarray array) noexcept
    cdef int narrow(self, cnp.ndarray array, char* target) except -1
    cdef int check_range(self, cnp.ndarray array) except -1
