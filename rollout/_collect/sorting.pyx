"""Turns what a `Store` has logged into the columns of a rollout."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from rollout._codec.buffer cimport Buffer, extend
from rollout._codec.values cimport load, new_array
from rollout._collect.order cimport order_of
from rollout._collect.store cimport Step, Store, Tail
from rollout._data.arrays cimport have_like_rows, new_rows_like

import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.episodes import Episodes
from rollout._data.global_states import GlobalStates
from rollout._data.next_obs import Successors, two_copies
from rollout._data.scores import scores_of
from rollout._data.tails import Tails
from rollout._data.transitions import Rollout
from rollout.errors import UsageError

cnp.import_array()

cdef enum:
    SMALL_BYTES = 8 << 10  # a log up to this size takes no more memory than a rollout's arrays
    BLOCK_ROWS = 256  # their steps stay in the cache while one column after the other is filled

cdef enum Form:
    WIDE, NARROW, LINK, REAL, FLAG

cdef Step sample


cdef size_t at(void* field) noexcept:
    return <char*>field - <char*>&sample


cdef dict step_fields = {
    "reward": (REAL, at(&sample.reward)),
    "terminated": (FLAG, at(&sample.terminated)),
    "truncated": (FLAG, at(&sample.truncated)),
    "env_id": (NARROW, at(&sample.env_id)),
    "agent": (NARROW, at(&sample.agent)),
    "t": (WIDE, at(&sample.t)),
    "life": (WIDE, at(&sample.life)),
    "step": (WIDE, at(&sample.step)),
    "next_row": (LINK, at(&sample.next)),
}


@cython.final
cdef class Sorted:
    """A closed store's steps as rows, by (t, env id, agent). `origin` names their pool."""

    def __cinit__(self, Store store not None, int64_t origin):
        cdef Py_ssize_t row, tails = 0
        self.store, self.rows, self.origin = store, store.settled, origin
        self.order, self.tail_order = order_of(store), empty(store.tail_count)
        self.numbers = Buffer.__new__(Buffer)
        self.row_of = <int64_t*>extend(self.numbers, 8 * (store.opened + store.tail_count))
        self.last = self.row_of + store.opened
        cdef int64_t* order = integers(self.order)
        cdef int64_t* row_of = self.row_of
        cdef Step* steps = store.step(0)
        cdef Step* step
        for row in range(store.opened):
            row_of[order[row]] = row
        for row in range(self.rows):
            step = steps + order[row]
            if step.next >= 0:
                continue
            if step.tail < 0:
                raise UsageError("the pool was stepped by hand while the collector held rows of it")
            self.last[tails], integers(self.tail_order)[tails] = row, step.tail
            tails += 1
        if tails != store.tail_count:
            raise RuntimeError(f"expected {store.tail_count} last rows, found {tails}")

    cdef inline Step* step(self, Py_ssize_t row) noexcept:
        return self.store.step(integers(self.order)[row])

    cdef rollout(self):
        """With what came from the envs' records. Call it once.

        Making an array takes longer than stepping a row, so a small rollout keeps the log, and
        builds each column when it is first read.
        """
        cdef Store store = self.store
        data = new_object(Rollout)
        data._rows = self
        obs = store.observations.finish(self.order, self.rows)
        self.tail_obs = store.tail_observations.finish(self.tail_order, store.tail_count)
        if store.is_plain and store.tail_count == self.rows:  # no row is a successor
            data.obs, self.kept_obs = obs, self.tail_obs
        else:
            data.obs, self.kept_obs = two_copies(obs, True)
        if store.global_states is not None:
            data.global_states = self.global_states()
        store.observations = store.tail_observations = store.global_states = None
        if store.steps.capacity > SMALL_BYTES:
            self.build_all(data)
        if store.object_rewards:
            data.reward = data.reward.astype(object)
            for index, blob in store.object_rewards.items():
                data.reward[self.row_of[<Py_ssize_t>index]] = load(blob)
        return data

    cdef int build_all(self, data) except -1:
        cdef Py_ssize_t start
        cdef list columns = [(self.blank(field), field) for field in step_fields.values()]
        for start in range(0, self.rows, BLOCK_ROWS):
            for column, field in columns:
                self.fill(column, field, start, min(start + BLOCK_ROWS, self.rows))
        for name, (column, _) in zip(step_fields, columns):
            setattr(data, name, column)
        for name in "successors", "tails", "episodes", "_episode_numbers":
            getattr(data, name)
        del data._rows
        return 0

    cpdef column(self, str name):
        if name == "successors":
            return self.successors()
        cdef tuple field = step_fields[name]
        cdef cnp.ndarray column = self.blank(field)
        self.fill(column, field, 0, self.rows)
        return column

    cdef cnp.ndarray blank(self, tuple field):
        cdef Form form = field[0]
        cdef int number = cnp.NPY_DOUBLE if form == REAL else cnp.NPY_INT64
        return empty(self.rows, cnp.NPY_BOOL if form == FLAG else number)

    cdef int fill(self, column, tuple field, Py_ssize_t start, Py_ssize_t stop) except -1:
        cdef Form form = field[0]
        cdef char* fields = self.store.steps.data + <size_t>field[1]
        cdef int64_t* order = integers(self.order)
        cdef int64_t* out = integers(<cnp.ndarray>column)
        cdef int64_t row, link
        if form == FLAG:
            for row in range(start, stop):
                (<char*>out)[row] = fields[order[row] * sizeof(Step)]
        elif form == NARROW:
            for row in range(start, stop):
                out[row] = (<int32_t*>(fields + order[row] * sizeof(Step)))[0]
        elif form == LINK:
            for row in range(start, stop):
                link = (<int32_t*>(fields + order[row] * sizeof(Step)))[0]
                out[row] = self.row_of[link] if link >= 0 else -1
        else:
            for row in range(start, stop):
                memcpy(out + row, fields + order[row] * sizeof(Step), 8)
        return 0

    cdef cnp.ndarray outcomes(self):
        """For each row, which of all the outcomes that the store has seen is its own."""
        cdef cnp.ndarray numbers = empty(self.rows)
        cdef Py_ssize_t row
        for row in range(self.rows):
            integers(numbers)[row] = self.step(row).outcome
        return numbers

    cdef joined(self, list parts):
        """One tree out of those that came with each `Store.open`."""
        if type(parts[0]) is dict:
            return {key: self.joined([each[key] for each in parts]) for key in <dict>parts[0]}
        if not are_alike(parts, self.store.opened):
            return tree.take(tree.join(parts), self.order[:self.rows])
        cdef cnp.ndarray part = parts[0]
        cdef cnp.ndarray column = new_rows_like(part, self.rows)
        cdef size_t index, width = cnp.PyArray_NBYTES(column) // max(self.rows, 1)
        cdef char* out = cnp.PyArray_BYTES(column)
        cdef int64_t* row = self.row_of
        for part in parts:
            for index in range(<size_t>cnp.PyArray_DIM(part, 0)):
                if row[0] < self.rows and width == 8:  # a constant size needs no call
                    memcpy(out + row[0] * 8, cnp.PyArray_BYTES(part) + index * 8, 8)
                elif row[0] < self.rows:
                    memcpy(out + row[0] * width, cnp.PyArray_BYTES(part) + index * width, width)
                row += 1
        return column

    def tails(self):
        """With no state."""
        cdef Store store = self.store
        cdef cnp.npy_intp index, number, count = store.tail_count
        names, infos = cnp.PyArray_ZEROS(1, &count, cnp.NPY_OBJECT, False), []
        for index in range(count):
            number = integers(self.tail_order)[index]
            infos.append(store.tail_infos[number])
            if store.tail_names[number]:
                names[index] = load(store.tail_names[number])
        tails = new_object(Tails)
        tails.obs, tails.state, tails.infos = self.tail_obs, None, Infos(infos)
        tails.agent_ids, tails.origin = names, self.origins(count)
        tails.state_lost = cnp.PyArray_ZEROS(1, &count, cnp.NPY_BOOL, False)
        tails.infos_lost = cnp.PyArray_ZEROS(1, &count, cnp.NPY_BOOL, False)
        return tails

    cpdef origins(self, Py_ssize_t count):
        cdef cnp.ndarray origins = empty(count)
        cdef Py_ssize_t index
        for index in range(count):
            integers(origins)[index] = self.origin
        return origins

    def episode_numbers(self):
        """For each tail, the number of its episode or -1."""
        cdef cnp.ndarray numbers = empty(self.store.tail_count, cnp.NPY_INT32)
        cdef Py_ssize_t index, count = 0
        cdef bint ended
        for index in range(self.store.tail_count):
            ended = self.store.tail(integers(self.tail_order)[index]).ended
            (<int32_t*>cnp.PyArray_DATA(numbers))[index] = count if ended else -1
            count += ended
        return numbers

    def episodes(self, vector_returns=None):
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
            row = self.last[index]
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
        if may_have_scores:
            scores = scores_of(returns, infos, monitored)
        else:
            scores = returns.copy() if count else returns
        return Episodes(env_id, agent, life, returns, lengths, terminated, infos, scores, rows)

    cdef successors(self):
        cdef cnp.ndarray places = empty(self.rows, cnp.NPY_INT32)
        cdef cnp.ndarray tails = empty(self.rows, cnp.NPY_INT32)
        cdef int32_t* place = <int32_t*>cnp.PyArray_DATA(places)
        cdef int32_t* tail = <int32_t*>cnp.PyArray_DATA(tails)
        cdef Py_ssize_t number, row, link
        for number in range(self.store.tail_count):
            tail[self.last[number]] = number
        for number in reversed(range(self.store.opened)):  # a step comes after its life's earlier
            row, link = self.row_of[number], self.store.step(number).next
            if row < self.rows:
                place[row] = self.row_of[link] if link >= 0 else -1
                if link >= 0:
                    tail[row] = tail[place[row]]
        return Successors(self.kept_obs, places, tails)

    cdef global_states(self):
        next_row = self.column("next_row")
        at = as_numbers(self.store.step_states)[self.order[:self.rows]]
        next_at = at[next_row]
        next_at[next_row < 0] = as_numbers(self.store.tail_states)[self.tail_order]
        return GlobalStates.of(self.store.global_states.column.finish(), at, next_at)


cdef object new_object = object.__new__  # `__init__` would check or copy every column
# By type number. They hold nothing, so all rollouts can share them.
cdef list no_rows = [np.empty(0, cnp.PyArray_DescrFromType(n)) for n in range(cnp.NPY_DOUBLE + 1)]


cdef inline cnp.ndarray empty(cnp.npy_intp rows, int type_number=cnp.NPY_INT64):
    return new_array(1, &rows, type_number) if rows else <cnp.ndarray>no_rows[type_number]


cdef inline int64_t* integers(cnp.ndarray array) noexcept:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline double* reals(cnp.ndarray array) noexcept:
    return <double*>cnp.PyArray_DATA(array)


cdef inline uint8_t* flags(cnp.ndarray array) noexcept:
    return <uint8_t*>cnp.PyArray_DATA(array)


cdef as_numbers(Buffer numbers):
    return np.frombuffer(numbers.data[:numbers.size] if numbers.size else b"", np.int64)


cdef bint are_alike(list parts, Py_ssize_t rows) except -1:
    """Whether they are contiguous numeric arrays of one dtype and row shape, `rows` in all."""
    for part in parts:
        if not have_like_rows(part, parts[0]):
            return False
        rows -= cnp.PyArray_DIM(<cnp.ndarray>part, 0)
    return rows == 0
