cimport cython
from libc.stdint cimport int64_t

from rollout._books cimport Book


@cython.final
cdef class Delivery:
    cdef list layouts
    cdef list flights
    cdef list books  # those with rows to answer, in row order
    cdef readonly list acting, outcomes  # Rows, by role
    cdef list cuts  # the same, made when there is one
    cdef Py_ssize_t rows

    cdef int add_book(self, Book book, int64_t horizon) except -1
    cdef int add_flights(self, list flights, bint in_env_order, int64_t horizon) except -1
    cdef int commit(self) except -1
    cdef int cut_lives(self, Book book) except -1


cdef Delivery new_delivery(list layouts, Py_ssize_t expected)
