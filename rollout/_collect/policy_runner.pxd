cimport cython

from rollout._codec.layout cimport Layout
from rollout._collect.recorder cimport Recorder
from rollout._data.rows cimport RowFormat, Rows
from rollout._os.interrupts cimport Deferral


@cython.final
cdef class PolicyRunner:
    cdef readonly object role, states
    cdef Recorder recorder  # during a call that stores this role
    cdef RowFormat format
    cdef Layout action_layout
    cdef object keeper  # a StateKeeper, or None
    cdef object owner  # the policy whose states those are

    cdef policy_in(self, policies)
    cdef tuple decide(self, policy, batch, Rows rows, Deferral deferral)
    cdef int keep(self, Rows rows, tuple decision) except -1
    cdef tuple checked(self, Rows rows, action, extras, state)
