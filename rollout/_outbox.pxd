cimport cython
from libc.stdint cimport uint64_t

from rollout._books cimport Book
from rollout._record cimport Draft


@cython.final
cdef class Outbox:
    cdef list groups  # that have commands prepared
    cdef uint64_t stamp

    cdef list distinct(self, dict books, list env_ids)
    cdef Draft draft_for(self, Book book)
    cdef int add_steps(self, list books, list actions, list layouts, list names) except -1
    cdef int add_command(self, Book book, int command, arguments) except -1
    cdef int launch(self, list flights) except -1
    cdef void discard(self) noexcept
