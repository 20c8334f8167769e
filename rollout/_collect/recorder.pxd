cimport cython

from rollout._codec.layout cimport Layout
from rollout._collect.store cimport Store
from rollout._data.rows cimport RowFormat, Rows
from rollout._scheduler.delivery cimport Delivery


@cython.final
cdef class Recorder:
    cdef Store store
    cdef RowFormat format
    cdef Layout action_layout
    cdef object states
    cdef dict info_keys, infos
    cdef list actions, extras  # a tree for each batch
    cdef object extras_form
    cdef bint only_reopened
    cdef list vectors  # outcomes' rewards and returns
    cdef list unplayed  # Episodes
    cdef list tail_states  # a number of tails, and their state or None
    cdef Py_ssize_t tails_seen  # by those
    cdef bint has_states
    cdef object containers

    cdef int check(self, extras) except -1
    cdef int reopen(self, Rows idle, moves) except -1
    cdef int add_actions(self, Rows rows, actions, extras) except -1
    cdef add_outcomes(self, Delivery delivery, Py_ssize_t role)
    cdef tuple finish(self, Rows living, Rows idle, origin)
