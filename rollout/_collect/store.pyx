"""Logs transitions as they happen, and links those of one life."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from rollout._codec.buffer cimport Buffer, extend
from rollout._codec.layout cimport Column
from rollout._collect.state_index cimport StateIndex
from rollout._protocol.record cimport MONITORED, TERMINATED, TRUNCATED, VECTOR, Item, Record
from rollout._data.rows cimport Row, RowFormat, Rows, read_global_state, read_observation
from rollout._codec.values cimport new_array

import numpy as np

from rollout._os.pages import copy_on_write

cnp.import_array()


cdef struct Step:
    int64_t life
    int64_t step
    int64_t t
    int64_t depth  # the same life's steps before this one here
    int64_t previous  # the same life's step before this one, or -1
    int64_t next  # and the one after, once that has its outcome
    int64_t tail  # where its successor is, if that is in no step
    int64_t outcome  # counts the outcomes seen; -1 while it has none
    double reward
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


cdef Tail one_tail
TAIL = np.asarray(<Tail[:1]>&one_tail).dtype
cdef tuple WHOLE_COLUMNS = ("life", "step", "t", "env_id", "agent", "next_row", "tail", "outcome")


@cython.final
@cython.internal
cdef class GlobalStateLog:
    """Rows of one env step come together, and share one entry."""

    cdef Column column
    cdef int64_t count
    cdef Record record  # where the latest entry came from
    cdef uint32_t offset

    cdef int note(self, Row* row, Buffer numbers) except -1:
        """Append the number of this row's entry to `numbers`."""
        if <Record>row.record is not self.record or row.item.global_state_at != self.offset:
            read_global_state(row, self.column)
            self.record, self.offset = <Record>row.record, row.item.global_state_at
            self.count += 1
        (<int64_t*>extend(numbers, 8))[0] = self.count - 1
        return 0


@cython.final
cdef class Store:
    """One role's steps, in the order of their actions. Observations come from the records."""

    cdef Column observations, tail_observations
    cdef Buffer steps, tails
    cdef Buffer latest  # by agent_index: its last step, or -1
    cdef GlobalStateLog global_states  # None if the pool has none
    cdef Buffer step_states, tail_states  # numbers in that log
    cdef readonly Py_ssize_t outcomes, opened, settled, tail_count
    cdef readonly list tail_infos, tail_names
    cdef readonly dict object_rewards  # by step, still encoded

    def __cinit__(self, RowFormat format not None, Py_ssize_t expected_steps, Py_ssize_t lives):
        with copy_on_write():
            self.observations = format.observations.column(expected_steps)
        self.tail_observations = format.observations.column(lives)
        if format.global_state is not None:
            self.global_states = GlobalStateLog()
            self.global_states.column = format.global_state.column(lives)
            self.step_states, self.tail_states = Buffer(), Buffer()
        self.steps, self.tails, self.latest = Buffer(), Buffer(), Buffer()
        self.tail_infos, self.tail_names, self.object_rewards = [], [], {}

    cdef inline Step* step(self, int64_t index) noexcept:
        return <Step*>self.steps.data + index

    cdef int64_t* agent_index(self, Item* item) except NULL:
        while self.latest.size <= 8 * <size_t>item.agent_index:
            (<int64_t*>extend(self.latest, 8))[0] = -1
        return <int64_t*>self.latest.data + item.agent_index

    cdef inline bint leads_to(self, int64_t index, Item* item) noexcept:
        return index >= 0 and self.step(index).life == item.life and (
            self.step(index).step + 1 == item.step
        )

    cdef inline bint goes_on(self, int64_t index, Item* item) noexcept:
        return self.leads_to(index, item) and self.step(index).outcome >= 0

    def depths(self, Rows rows not None):
        """For each of these observations, how many steps of its life are here."""
        cdef Py_ssize_t index
        cdef int64_t number
        found = np.zeros(rows.count, np.int64)
        cdef int64_t[::1] depths = found
        for index in range(rows.count):
            number = self.agent_index(rows.row(index).item)[0]
            if self.goes_on(number, rows.row(index).item):
                depths[index] = self.step(number).depth + 1
        return found

    def open(self, Rows rows not None):
        """Begin a step for each row that was given an action."""
        cdef Py_ssize_t index
        cdef Item* item
        cdef Step* step
        cdef int64_t* agent_index
        for index in range(rows.count):
            item = rows.row(index).item
            read_observation(rows.row(index), self.observations)
            if self.global_states is not None:
                self.global_states.note(rows.row(index), self.step_states)
            agent_index = self.agent_index(item)
            step = <Step*>extend(self.steps, sizeof(Step))
            step[0] = Step(
                item.life, item.step, item.t, 0, -1, -1, -1, -1, 0, item.env, item.agent, 0, 0
            )
            if self.goes_on(agent_index[0], item):
                step.previous, step.depth = agent_index[0], self.step(agent_index[0]).depth + 1
            agent_index[0] = self.opened
            self.opened += 1

    def settle(self, Rows outcomes not None):
        cdef Py_ssize_t index
        cdef Row* row
        cdef Step* step
        cdef int64_t number
        for index in range(outcomes.count):
            row = outcomes.row(index)
            number = self.agent_index(row.item)[0]
            if not self.leads_to(number, row.item) or self.step(number).outcome >= 0:
                continue  # its action was not ours
            step = self.step(number)
            step.outcome = self.outcomes + index
            step.reward = row.item.reward
            step.terminated = row.item.flags & TERMINATED != 0
            step.truncated = row.item.flags & TRUNCATED != 0
            self.settled += 1
            if step.previous >= 0:
                self.step(step.previous).next = number
            if step.terminated or step.truncated:
                self.add_tail(number, row, True)
            if row.item.reward_at and not row.item.flags & VECTOR:
                self.object_rewards[number] = (<Record>row.record).blob(row.item.reward_at)
        self.outcomes += outcomes.count

    def open_steps(self, Rows rows not None):
        """For each of these observations, the step from it that has no outcome yet, or -1."""
        cdef Py_ssize_t index
        cdef Item* item
        cdef int64_t number
        found = np.full(rows.count, -1, np.int64)
        cdef int64_t[::1] numbers = found
        for index in range(rows.count):
            item = rows.row(index).item
            number = self.agent_index(item)[0]
            if number >= 0 and self.step(number).outcome < 0:
                if self.step(number).life == item.life and self.step(number).step == item.step:
                    numbers[index] = number
        return found

    def close(self, Rows lives not None, bint truncate):
        """End these lives at their latest observation. A step without an outcome is left out."""
        cdef Py_ssize_t index
        cdef Row* row
        cdef int64_t number
        for index in range(lives.count):
            row = lives.row(index)
            number = self.agent_index(row.item)[0]
            if number >= 0 and self.step(number).outcome < 0:
                number = self.step(number).previous
            if self.leads_to(number, row.item):
                self.step(number).truncated = truncate
                self.add_tail(number, row, False)

    cdef int add_tail(self, int64_t number, Row* row, bint ended) except -1:
        cdef Item* item = row.item
        read_observation(row, self.tail_observations)
        if self.global_states is not None:
            self.global_states.note(row, self.tail_states)
        self.tail_infos.append((<Record>row.record).blob(item.info_at))
        self.tail_names.append((<Record>row.record).blob(item.name_at))
        (<Tail*>extend(self.tails, sizeof(Tail)))[0] = Tail(
            item.life, item.step, item.total, item.agent_index, ended, item.flags & MONITORED != 0
        )
        self.step(number).tail = self.tail_count
        self.tail_count += 1
        self.agent_index(item)[0] = -1
        return 0

    def tail_table(self):
        return np.frombuffer(self.tails.data[:self.tails.size] if self.tail_count else b"", TAIL)

    def tail_places(self, StateIndex places not None, Py_ssize_t first):
        """Where the recurrent state is of each tail from the `first` on."""
        cdef cnp.npy_intp index, count = self.tail_count - first
        cdef cnp.ndarray found = new_array(1, &count, cnp.NPY_INT64)
        cdef int64_t* numbers = <int64_t*>cnp.PyArray_DATA(found)
        cdef Tail* tail
        for index in range(count):
            tail = <Tail*>self.tails.data + first + index
            numbers[index] = places.of(tail.agent_index, tail.life, tail.step)
        return found

    def order(self):
        """The steps by (t, env id, agent), with those that got no outcome last."""
        cdef int64_t[::1] keys = np.empty(self.opened, np.int64)
        cdef int64_t index, envs = 1, agents = 1
        cdef Step* step
        for index in range(self.opened):
            envs = max(envs, self.step(index).env_id + 1)
            agents = max(agents, self.step(index).agent + 1)
        for index in range(self.opened):
            step = self.step(index)
            keys[index] = (step.t * envs + step.env_id) * agents + step.agent
            if step.outcome < 0:
                keys[index] = INT64_MAX
        return np.argsort(keys, kind="stable")

    def columns(self, const int64_t[::1] order not None):
        """Those of the settled steps, given in `order`."""
        cdef Py_ssize_t row, rows = self.settled
        cdef int64_t[::1] row_of = np.empty(self.opened, np.int64)
        table = {name: np.empty(rows, np.int64) for name in WHOLE_COLUMNS}
        table["reward"] = np.empty(rows)
        table["terminated"], table["truncated"] = np.empty(rows, bool), np.empty(rows, bool)
        cdef int64_t[::1] life, number, t, env_id, agent, next_row, tail, outcome
        life, number, t, env_id, agent, next_row, tail, outcome = map(table.get, WHOLE_COLUMNS)
        cdef double[::1] reward = table["reward"]
        cdef uint8_t[::1] terminated = table["terminated"], truncated = table["truncated"]
        cdef Step* step
        for row in range(rows):
            row_of[order[row]] = row
        for row in range(rows):
            step = self.step(order[row])
            life[row], number[row], t[row] = step.life, step.step, step.t
            env_id[row], agent[row], reward[row] = step.env_id, step.agent, step.reward
            terminated[row], truncated[row] = step.terminated, step.truncated
            next_row[row] = row_of[step.next] if step.next >= 0 else -1
            tail[row], outcome[row] = step.tail, step.outcome
        return table

    def finish(self):
        """The steps' observations, and the tails'. Call it once."""
        return self.observations.finish(), self.tail_observations.finish()

    def finish_global_states(self):
        """The distinct ones, and which each step and each tail has. Call it once."""
        if self.global_states is None:
            return None
        states = self.global_states.column.finish()
        return states, as_numbers(self.step_states), as_numbers(self.tail_states)


cdef as_numbers(Buffer numbers):
    return np.frombuffer(numbers.data[:numbers.size] if numbers.size else b"", np.int64)


def permute(cnp.ndarray array not None, const int64_t[::1] order not None):
    """`array[:] = array[order]` without a second array, which for images would be large."""
    cdef Py_ssize_t start, row, rows = order.shape[0]
    if not cnp.PyArray_ISCARRAY(array) or len(array) != rows:
        raise ValueError("expected a contiguous array with a row for each index")
    cdef size_t width = cnp.PyArray_NBYTES(array) // max(rows, 1)
    cdef char* data = cnp.PyArray_BYTES(array)
    cdef Buffer scratch = Buffer()
    cdef char* spare = extend(scratch, width + rows)
    cdef char* placed = spare + width
    memset(placed, 0, rows)
    for start in range(rows):
        if placed[start] or order[start] == start:
            continue
        memcpy(spare, data + start * width, width)
        row = start
        while order[row] != start:
            if not 0 <= order[row] < rows or placed[row]:
                raise ValueError("expected a permutation")
            memcpy(data + row * width, data + order[row] * width, width)
            placed[row] = True
            row = order[row]
        memcpy(data + row * width, spare, width)
        placed[row] = True
