"""Turns what a `Store` has logged into the columns of a rollout."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from rollout._codec.buffer cimport Buffer
from rollout._codec.values cimport is_plain_array, load, new_array
from rollout._collect.store cimport Step, Store, Tail

import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.episodes import Episodes
from rollout._data.global_states import GlobalStates
from rollout._data.next_obs import Successors, two_copies
from rollout._data.scores import scores_of
from rollout._data.tails import Tails
from rollout.errors import UsageError

cnp.import_array()


@cython.final
cdef class Sorted:
    """A closed store's steps as rows, by (t, env id, agent). Take each of its parts once."""

    cdef Store store
    cdef Py_ssize_t rows
    cdef cnp.ndarray order  # by row, its step; then come the steps that got no outcome
    cdef cnp.ndarray row_of  # by step
    cdef cnp.ndarray last  # the rows that have no next one
    cdef readonly cnp.ndarray tail_order  # the store's tails of those

    def __cinit__(self, Store store not None):
        cdef Py_ssize_t row, tails = 0
        self.store, self.rows = store, store.settled
        self.order = cnp.PyArray_ArgSort(sort_keys(store), 0, cnp.NPY_MERGESORT)
        self.row_of = empty(store.opened)
        self.last, self.tail_order = empty(store.tail_count), empty(store.tail_count)
        for row in range(store.opened):
            integers(self.row_of)[integers(self.order)[row]] = row
        for row in range(self.rows):
            if self.step(row).next < 0 and self.step(row).tail < 0:
                raise UsageError("the pool was stepped by hand while the collector held rows of it")
            if self.step(row).next < 0:
                integers(self.last)[tails] = row
                integers(self.tail_order)[tails] = self.step(row).tail
                tails += 1
        if tails != store.tail_count:
            raise RuntimeError(f"expected {store.tail_count} last rows, found {tails}")

    cdef inline Step* step(self, Py_ssize_t row) noexcept:
        return self.store.step(integers(self.order)[row])

    def columns(self):
        """Those of a `Rollout` that come from the envs' records."""
        cdef Py_ssize_t row, rows = self.rows
        cdef cnp.ndarray life = empty(rows), number = empty(rows), t = empty(rows)
        cdef cnp.ndarray env_id = empty(rows), agent = empty(rows), next_row = empty(rows)
        cdef cnp.ndarray reward = empty(rows, cnp.NPY_DOUBLE)
        cdef cnp.ndarray terminated = empty(rows, cnp.NPY_BOOL)
        cdef cnp.ndarray truncated = empty(rows, cnp.NPY_BOOL)
        cdef Step* step
        for row in range(rows):
            step = self.step(row)
            integers(life)[row], integers(number)[row] = step.life, step.step
            integers(env_id)[row], integers(agent)[row] = step.env_id, step.agent
            integers(t)[row], reals(reward)[row] = step.t, step.reward
            flags(terminated)[row], flags(truncated)[row] = step.terminated, step.truncated
            integers(next_row)[row] = integers(self.row_of)[step.next] if step.next >= 0 else -1
        if self.store.object_rewards:
            reward = reward.astype(object)
            for index, blob in self.store.object_rewards.items():
                reward[self.row_of[index]] = load(blob)
        obs, kept = two_copies(self.store.observations.finish(self.order, rows))
        return {
            "obs": obs,
            "successors": self.successors(kept, next_row),
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "env_id": env_id,
            "agent": agent,
            "t": t,
            "life": life,
            "step": number,
            "next_row": next_row,
            "global_states": self.global_states(next_row),
        }

    def outcomes(self):
        """For each row, which of all the outcomes that the store has seen is its own."""
        cdef cnp.ndarray numbers = empty(self.rows)
        cdef Py_ssize_t row
        for row in range(self.rows):
            integers(numbers)[row] = self.step(row).outcome
        return numbers

    cpdef column(self, list parts):
        """One tree out of those that came with each `Store.open`."""
        if type(parts[0]) is dict:
            return {key: self.column([each[key] for each in parts]) for key in <dict>parts[0]}
        if not are_alike(parts, self.store.opened):
            return tree.take(tree.join(parts), self.order[:self.rows])
        cdef cnp.ndarray part = parts[0]
        cdef cnp.npy_intp[64] shape
        memcpy(shape, cnp.PyArray_DIMS(part), cnp.PyArray_NDIM(part) * sizeof(cnp.npy_intp))
        shape[0] = self.rows
        cdef cnp.ndarray column = new_array(cnp.PyArray_NDIM(part), shape, cnp.PyArray_TYPE(part))
        cdef size_t index, width = cnp.PyArray_NBYTES(column) // max(self.rows, 1)
        cdef int64_t* row = integers(self.row_of)
        for part in parts:
            for index in range(<size_t>cnp.PyArray_DIM(part, 0)):
                if row[0] < self.rows:
                    memcpy(
                        cnp.PyArray_BYTES(column) + row[0] * width,
                        cnp.PyArray_BYTES(part) + index * width,
                        width,
                    )
                row += 1
        return column

    def tails(self, int64_t origin):
        """With no state."""
        cdef Store store = self.store
        cdef cnp.npy_intp index, number, count = store.tail_count
        cdef cnp.ndarray origins = empty(count)
        names, infos = cnp.PyArray_ZEROS(1, &count, cnp.NPY_OBJECT, False), []
        for index in range(count):
            number = integers(self.tail_order)[index]
            integers(origins)[index] = origin
            infos.append(store.tail_infos[number])
            if store.tail_names[number]:
                names[index] = load(store.tail_names[number])
        tails = Tails.__new__(Tails)  # `__init__` would copy the columns
        tails.obs = store.tail_observations.finish(self.tail_order, count)
        tails.state, tails.infos, tails.agent_ids, tails.origin = None, Infos(infos), names, origins
        tails.state_lost = cnp.PyArray_ZEROS(1, &count, cnp.NPY_BOOL, False)
        tails.infos_lost = cnp.PyArray_ZEROS(1, &count, cnp.NPY_BOOL, False)
        return tails

    def episodes(self, vector_returns):
        """`vector_returns` has the return so far of each row, or is None."""
        cdef Py_ssize_t index, row, at = 0, count = 0
        for index in range(self.store.tail_count):
            count += self.store.tail(index).ended
        cdef cnp.ndarray env_id = empty(count), agent = empty(count), life = empty(count)
        cdef cnp.ndarray lengths = empty(count), rows = empty(count)
        cdef cnp.ndarray returns = empty(count, cnp.NPY_DOUBLE)
        cdef cnp.ndarray terminated = empty(count, cnp.NPY_BOOL)
        cdef cnp.ndarray monitored = empty(count, cnp.NPY_BOOL)
        cdef list blobs = []
        cdef bint may_have_scores = False
        cdef Step* step
        cdef Tail* tail
        for index in range(self.store.tail_count):
            row = integers(self.last)[index]
            step = self.step(row)
            tail = self.store.tail(step.tail)
            if tail.ended:
                integers(env_id)[at], integers(agent)[at] = step.env_id, step.agent
                integers(life)[at], integers(lengths)[at] = step.life, tail.step
                integers(rows)[at], reals(returns)[at] = row, tail.total
                flags(terminated)[at], flags(monitored)[at] = step.terminated, tail.monitored
                blobs.append(self.store.tail_infos[step.tail])
                may_have_scores |= tail.monitored or len(blobs[at]) > 0
                at += 1
        if vector_returns is not None:
            returns = vector_returns[rows]
        infos = Infos(blobs)
        scores = scores_of(returns, infos, monitored) if may_have_scores else returns.copy()
        return Episodes(env_id, agent, life, returns, lengths, terminated, infos, scores, rows)

    cdef successors(self, obs, cnp.ndarray next_row):
        cdef cnp.ndarray places = empty(self.rows, cnp.NPY_INT32)
        cdef cnp.ndarray tails = empty(self.rows, cnp.NPY_INT32)
        cdef int32_t* place = <int32_t*>cnp.PyArray_DATA(places)
        cdef int32_t* tail = <int32_t*>cnp.PyArray_DATA(tails)
        cdef Py_ssize_t number, row
        for number in range(self.store.tail_count):
            tail[integers(self.last)[number]] = number
        for number in reversed(range(self.store.opened)):  # a step comes after its life's earlier
            row = integers(self.row_of)[number]
            if row < self.rows:
                place[row] = integers(next_row)[row]
                if place[row] >= 0:
                    tail[row] = tail[place[row]]
        return Successors(obs, places, tails)

    cdef global_states(self, next_row):
        if self.store.global_states is None:
            return None
        at = as_numbers(self.store.step_states)[self.order[:self.rows]]
        next_at = at[next_row]
        next_at[self.last] = as_numbers(self.store.tail_states)[self.tail_order]
        return GlobalStates.of(self.store.global_states.column.finish(), at, next_at)


cdef inline cnp.ndarray empty(cnp.npy_intp rows, int type_number=cnp.NPY_INT64):
    return new_array(1, &rows, type_number)


cdef inline int64_t* integers(cnp.ndarray array) noexcept:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline double* reals(cnp.ndarray array) noexcept:
    return <double*>cnp.PyArray_DATA(array)


cdef inline uint8_t* flags(cnp.ndarray array) noexcept:
    return <uint8_t*>cnp.PyArray_DATA(array)


cdef as_numbers(Buffer numbers):
    return np.frombuffer(numbers.data[:numbers.size] if numbers.size else b"", np.int64)


cdef cnp.ndarray sort_keys(Store store):
    cdef cnp.ndarray keys = empty(store.opened)
    cdef int64_t index, envs = 1, agents = 1
    cdef Step* step
    for index in range(store.opened):
        envs = max(envs, store.step(index).env_id + 1)
        agents = max(agents, store.step(index).agent + 1)
    for index in range(store.opened):
        step = store.step(index)
        integers(keys)[index] = (
            INT64_MAX if step.outcome < 0 else (step.t * envs + step.env_id) * agents + step.agent
        )
    return keys


cdef bint are_alike(list parts, Py_ssize_t rows) except -1:
    """Whether they are contiguous numeric arrays of one dtype and row shape, `rows` in all."""
    cdef cnp.ndarray part, first
    for each in parts:
        if not is_plain_array(each):
            return False
        part, first = each, parts[0]
        if not (
            cnp.PyArray_IS_C_CONTIGUOUS(part)
            and cnp.PyArray_TYPE(part) == cnp.PyArray_TYPE(first)
            and cnp.PyArray_NDIM(part) == cnp.PyArray_NDIM(first)
            and cnp.PyArray_CompareLists(
                cnp.PyArray_DIMS(part) + 1, cnp.PyArray_DIMS(first) + 1, cnp.PyArray_NDIM(part) - 1
            )
        ):
            return False
        rows -= cnp.PyArray_DIM(part, 0)
    return rows == 0
