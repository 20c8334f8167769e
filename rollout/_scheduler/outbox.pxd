cimport cython
from libc.stdint cimport uint64_t

from rollout._scheduler.state cimport EnvState, Group
from rollout._protocol.record cimport Verb


@cython.final
cdef class Outbox:
    cdef list groups  # that have commands prepared
    cdef uint64_t stamp
    cdef bint by_worker  # a worker's groups travel as one, which saves a record each way

    cdef list distinct(self, dict envs, list env_ids)
    cdef Group enlist(self, list envs)
    cdef int add_steps(
        self, list envs, list actions, list checked, list layouts, list formats, list names
    ) except -1
    cdef int add_command(self, EnvState env, Verb verb, arguments) except -1
    cdef int launch(self, list pending_steps) except -1
    cdef void discard(self) noexcept
