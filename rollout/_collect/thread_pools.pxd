cimport cython


@cython.final
cdef class ThreadLimit:
    cdef object search
    cdef int limit  # the search's count
    cdef list lowered  # pools, each with the size that it had
    cdef bint owns_shared
    cdef Py_ssize_t rows, batches  # in this window
    cdef double start, left

    cpdef count(self, Py_ssize_t rows)
    cdef int lower(self) except -1
    cdef int restore(self) except -1
