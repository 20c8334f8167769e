"""Logs transitions as they happen, and links those of one life."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rollout._codec.buffer cimport Buffer, extend
from rollout._collect.observations cimport in_any_order, in_rounds
from rollout._collect.state_index cimport StateIndex
from rollout._protocol.record cimport MONITORED, TERMINATED, TRUNCATED, VECTOR, Item, Record
from rollout._data.rows cimport Row, RowFormat, Rows, read_global_state
from rollout._codec.values cimport new_array

import numpy as np

from rollout._os.pages import copy_on_write

cnp.import_array()

cdef enum:
    MOST_PLAIN_BYTES = 128 << 10  # malloc may hand more back to the kernel, and refilling is slow


@cython.final
cdef class GlobalStateLog:
    """Rows of one env step come together, and share one entry."""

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

    def __cinit__(self, RowFormat format not None, Py_ssize_t expected_steps, Py_ssize_t lives):
        self.is_plain = (
            expected_steps == lives and lives * format.observations.least_bytes < MOST_PLAIN_BYTES
        )
        if self.is_plain:  # one step, so `obs` and `next_obs` will have nothing to share
            self.observations = in_any_order(format, lives)
        else:
            with copy_on_write():
                self.observations = in_rounds(format, expected_steps, lives)
        self.tail_observations = in_any_order(format, lives)
        if format.global_state is not None:
            self.global_states = GlobalStateLog()
            self.global_states.column = format.global_state.column(lives)
            self.step_states, self.tail_states = Buffer(), Buffer()
        self.steps, self.tails, self.latest = Buffer(), Buffer(), Buffer()
        self.steps.grow(min(expected_steps, 1 << 16) * sizeof(Step) + 1)
        self.tails.grow(lives * sizeof(Tail) + 1)
        self.tail_infos, self.tail_names, self.object_rewards = [], [], {}

    def depths(self, Rows rows not None):
        """For each of these observations, how many steps of its life are here."""
        cdef Py_ssize_t index
        cdef int64_t number
        cdef cnp.ndarray found = np.zeros(rows.count, np.int64)
        cdef int64_t* depths = <int64_t*>cnp.PyArray_DATA(found)
        for index in range(rows.count):
            number = self.agent_index(rows.row(index).item)[0]
            if self.goes_on(number, rows.row(index).item):
                depths[index] = self.step(number).depth + 1
        return found

    cdef int open(self, Rows rows) except -1:
        """Begin a step for each row that was given an action."""
        cdef Py_ssize_t index
        cdef Item* item
        cdef Step* step
        cdef int64_t* agent_index
        for index in range(rows.count):
            item = rows.row(index).item
            self.observations.add(rows.row(index))
            if self.global_states is not None:
                self.global_states.note(rows.row(index), self.step_states)
            agent_index = self.agent_index(item)
            step = <Step*>extend(self.steps, sizeof(Step))
            step[0] = Step(
                item.life, item.step, item.t, 0, 0, -1, -1, -1, -1, item.env, item.agent, 0, 0
            )
            if self.goes_on(agent_index[0], item):
                step.previous, step.depth = agent_index[0], self.step(agent_index[0]).depth + 1
            agent_index[0] = self.opened
            self.opened += 1
        return 0

    cdef int settle(self, Rows outcomes) except -1:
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
        return 0

    def open_steps(self, Rows rows not None):
        """For each of these observations, the step from it that has no outcome yet, or -1."""
        cdef Py_ssize_t index
        cdef Item* item
        cdef int64_t number
        cdef cnp.ndarray found = np.full(rows.count, -1, np.int64)
        cdef int64_t* numbers = <int64_t*>cnp.PyArray_DATA(found)
        for index in range(rows.count):
            item = rows.row(index).item
            number = self.agent_index(item)[0]
            if number >= 0 and self.step(number).outcome < 0:
                if self.step(number).life == item.life and self.step(number).step == item.step:
                    numbers[index] = number
        return found

    cdef int close(self, Rows lives, bint truncate) except -1:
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
        return 0

    cdef int add_tail(self, int64_t number, Row* row, bint ended) except -1:
        cdef Item* item = row.item
        self.tail_observations.add(row)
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

    def tail_places(self, StateIndex places not None, Py_ssize_t first):
        """Where the recurrent state is of each tail from the `first` on."""
        cdef cnp.npy_intp index, count = self.tail_count - first
        cdef cnp.ndarray found = new_array(1, &count, cnp.NPY_INT64)
        cdef int64_t* numbers = <int64_t*>cnp.PyArray_DATA(found)
        cdef Tail* tail
        for index in range(count):
            tail = self.tail(first + index)
            numbers[index] = places.of(tail.agent_index, tail.life, tail.step)
        return found
