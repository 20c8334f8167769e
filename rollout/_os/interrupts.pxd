cimport cython


@cython.final
cdef class Deferral:
    cdef public bint open
    cdef dict handlers  # those that it stands in for, by signal
    cdef list held
    cdef double held_since

    cpdef check(self)
    cdef int take(self, number) except -1
    cdef int leave(self) except -1
