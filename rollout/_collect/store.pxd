cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from rollout._codec.buffer cimport Buffer, extend
from rollout._codec.layout cimport Column
from rollout._collect.observations cimport Observations
from rollout._data.rows cimport Row, Rows
from rollout._protocol.record cimport Item, Record


cdef struct Step:  # 64 bytes
    int64_t life
    int64_t step
    int64_t t
    double reward
    int32_t depth  # the same life's steps before this one here
    int32_t previous  # the same life's step before this one, or -1
    int32_t next  # and the one after, once that has its outcome
    int32_t tail  # where its successor is, if that is in no step
    int32_t outcome  # counts the outcomes seen; -1 while it has none
    int32_t env_id
    int32_t agent
    uint8_t terminated
    uint8_t truncated


cdef struct Tail:  # the observation after a life's last step here
    int64_t life
    int64_t step
    double total
    int32_t agent_index
    uint8_t ended  # by itself
    uint8_t monitored


@cython.final
cdef class GlobalStateLog:
    cdef Column column
    cdef int64_t count
    cdef Record record  # where the latest entry came from
    cdef uint32_t offset

    cdef int note(self, Row* row, Buffer numbers) except -1


@cython.final
cdef class Store:
    cdef Observations observations, tail_observations
    cdef bint is_plain  # its observations are in ordinary memory, which the caller may have
    cdef Buffer steps, tails
    cdef Buffer latest  # by agent_index: its last step, or -1
    cdef GlobalStateLog global_states  # None if the pool has none
    cdef Buffer step_states, tail_states  # numbers in that log
    cdef readonly Py_ssize_t outcomes, opened, settled, tail_count
    cdef list tail_infos, tail_names
    cdef dict object_rewards  # by step, still encoded

    cdef int open(self, Rows rows) except -1
    cdef int settle(self, Rows outcomes) except -1
    cdef int close(self, Rows lives, bint truncate) except -1
    cdef int add_tail(self, int64_t number, Row* row, bint ended) except -1

    cdef inline int64_t* agent_index(self, Item* item) except NULL:
        while self.latest.size <= 8 * <size_t>item.agent_index:
            (<int64_t*>extend(self.latest, 8))[0] = -1
        return <int64_t*>self.latest.data + item.agent_index

    cdef inline Step* step(self, int64_t index) noexcept:
        return <Step*>self.steps.data + index

    cdef inline Tail* tail(self, int64_t index) noexcept:
        return <Tail*>self.tails.data + index

    cdef inline bint leads_to(self, int64_t index, Item* item) noexcept:
        return index >= 0 and self.step(index).life == item.life and (
            self.step(index).step + 1 == item.step
        )

    cdef inline bint goes_on(self, int64_t index, Item* item) noexcept:
        return self.leads_to(index, item) and self.step(index).outcome >= 0
