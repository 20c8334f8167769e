cimport cython
from libc.stdint cimport int64_t

from rollout._protocol.record cimport Item, Record
from rollout._scheduler.state cimport EnvState


@cython.final
cdef class Delivery:
    cdef list formats
    cdef list pending_steps
    cdef list envs  # those with rows to answer, in row order
    cdef readonly list acting, outcomes  # Rows, by role
    cdef list cuts, unplayed_lives  # the same, made when there is one
    cdef Py_ssize_t rows

    cdef int add_env(self, EnvState env, int64_t horizon) except -1
    cdef int add_landed(self, list pending_steps, bint in_env_order, int64_t horizon) except -1
    cdef int add_idle(self, EnvState env) except -1
    cdef int commit(self) except -1
    cdef int cut_lives(self, EnvState env) except -1
    cdef int cut_life(self, Record record, Item* item) except -1


cdef Delivery new_delivery(list formats, Py_ssize_t expected)
