"""Which row of the recurrent state belongs to which observation."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from rollout._codec.buffer cimport Buffer, extend
from rollout._protocol.record cimport Item
from rollout._data.rows cimport Rows
from rollout._codec.values cimport new_array

cnp.import_array()


cdef inline int64_t place_for(int32_t agent_index, int64_t step) noexcept:
    return 1 + 2 * <int64_t>agent_index + (step & 1)


@cython.final
cdef class StateIndex:
    """Place 0 is for lives that have no state yet. Each agent has two, for even and odd steps.

    So the state that went with an observation is still there if the step from it is lost.
    """

    def __cinit__(self):
        self.owners = Buffer()

    def __len__(self):
        return self.owners.size // 8

    cdef int64_t of(self, int32_t agent_index, int64_t life, int64_t step) noexcept:
        cdef size_t place = place_for(agent_index, step)
        if 8 * place < self.owners.size and (<int64_t*>self.owners.data)[place] == life:
            return place
        return 0

    def find(self, Rows rows not None, int ahead):
        """The places of the observations that many steps after these."""
        cdef cnp.npy_intp index, count = rows.count
        cdef cnp.ndarray places = new_array(1, &count, cnp.NPY_INT64)
        cdef int64_t* found = <int64_t*>cnp.PyArray_DATA(places)
        cdef Item* item
        for index in range(count):
            item = rows.row(index).item
            found[index] = self.of(item.agent_index, item.life, item.step + ahead)
        return places

    def claim(self, Rows rows not None, int ahead):
        """Take places for the observations that many steps after these."""
        cdef cnp.npy_intp index, count = rows.count
        cdef cnp.ndarray places = new_array(1, &count, cnp.NPY_INT64)
        cdef Item* item
        cdef size_t place
        for index in range(count):
            item = rows.row(index).item
            place = place_for(item.agent_index, item.step + ahead)
            while self.owners.size <= 8 * place:
                (<int64_t*>extend(self.owners, 8))[0] = -1
            (<int64_t*>self.owners.data)[place] = item.life
            (<int64_t*>cnp.PyArray_DATA(places))[index] = place
        return places
