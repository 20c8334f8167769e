"""Slots with many rows: an env with several agents, and a host of several envs."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t

from rollout._codec.buffer cimport Cursor, put, put_count
from rollout._codec.layout cimport Column, Layout, Tensor
from rollout._protocol.record cimport ALIVE, EPISODE_OVER, FILLER, MAX_AGENTS, Item, Record
from rollout._worker.slots cimport Life, Role, Slot, expect_tuple, unpack_action

import numpy as np

from rollout._codec import fit
from rollout._codec.values import dump
from rollout.errors import Misfit

cnp.import_array()

cdef Layout rewards_layout = Tensor(np.float64, (), True), flags_layout = Tensor(np.bool_, ())


cdef int check_count(Py_ssize_t count, str what) except -1:
    if not 1 <= count <= MAX_AGENTS:
        raise Misfit(f"expected 1 to {<int>MAX_AGENTS:,} {what}, found {count:,}")
    return 0


cdef inline object lookup(table, name, str what):
    try:
        return table[name]
    except (KeyError, IndexError, TypeError):
        raise Misfit(f"expected an entry in the {what}, found {fit.describe(table)}") from None


@cython.final
cdef class AgentsSlot(Slot):
    """An env whose agents die and join. Each new life takes the lowest free place."""

    cdef list lives  # by place; None where it is free

    cdef int begin(self, result) except -1:
        observations, infos = expect_tuple(result, 2, "(observations, infos)")
        check_count(len(observations), "agents")
        self.lives = []
        return self.admit(list(observations), observations, infos)

    cdef int admit(self, list names, observations, infos) except -1:
        cdef Py_ssize_t place = 0
        cdef Life life
        for name in names:
            while place < len(self.lives) and self.lives[place] is not None:
                place += 1
            if place == len(self.lives):
                check_count(place + 1, "agents")
                self.lives.append(None)
            self.lives[place] = life = self.new_life(place, name, self.role_of(self, place, name))
            try:
                life.packed_name = dump(name)
                self.show(self.report(life), life, observations, infos)
            except Misfit as misfit:
                raise misfit.within(f"agent {name!r}, ")
        return 0

    cdef int show(self, Item* item, Life life, observations, infos) except -1:
        info = infos.get(life.name) if infos else None
        self.observe(item, life, lookup(observations, life.name, "observations"), info)
        item.name_at = self.draft.out.size
        put_count(self.draft.out, len(life.packed_name))
        return put(self.draft.out, <const char*>life.packed_name, len(life.packed_name))

    cdef int step(self, Record record, Item* commands, Py_ssize_t count) except -1:
        cdef Py_ssize_t index, living = 0
        cdef Life life
        cdef Item* item
        cdef list acting = [self.lives[commands[index].agent] for index in range(count)]
        actions = {}
        for index in range(count):
            life = acting[index]
            actions[life.name] = unpack_action(life, record, &commands[index])
        observations, rewards, terminated, truncated, infos = expect_tuple(
            self.driver.step(actions), 5, "(observations, rewards, terminated, truncated, infos)"
        )
        for life in acting:
            item = self.report(life)
            try:
                if self.settle(
                    item,
                    life,
                    lookup(rewards, life.name, "rewards"),
                    lookup(terminated, life.name, "terminated flags"),
                    lookup(truncated, life.name, "truncated flags"),
                ):
                    living += 1
                else:
                    self.lives[life.agent] = None
                self.show(item, life, observations, infos)
            except Misfit as misfit:
                raise misfit.within(f"agent {life.name!r}, ")
        if len(observations) > count:
            acted = {life.name for life in acting}
            joining = [
                name
                for name in observations
                if name not in acted and not (terminated.get(name) or truncated.get(name))
            ]
            self.admit(joining, observations, infos)
            living += len(joining)
        self.run_probe()
        return 0 if living else self.end_episode()


@cython.final
cdef class HostSlot(Slot):
    """A batched env. Its envs travel as the agents of one entry."""

    cdef list lives  # by env; None between an episode's end and the filler step
    cdef Role role
    cdef Py_ssize_t size

    cdef int begin(self, result) except -1:
        cdef Py_ssize_t env
        observations, infos = expect_tuple(result, 2, "(observations, infos)")
        self.size = self.driver.size
        check_count(self.size, "envs in one host")
        self.role = self.role_of(self, 0, 0)
        self.lives = [None] * self.size
        observations = self.conform(self.role.observations, observations, "observation")
        for env in range(self.size):
            self.start(env, observations, infos)
        return 0

    cdef conform(self, Layout layout, batch, str what):
        try:
            return layout.conform(batch, self.size)
        except Misfit as misfit:
            raise misfit.within(what)

    cdef int start(self, Py_ssize_t env, observations, infos) except -1:
        self.lives[env] = life = self.new_life(env, 0, self.role)
        return self.show(self.report(life), env, observations, infos)

    cdef int show(self, Item* item, Py_ssize_t env, observations, infos) except -1:
        item.data_at = self.draft.out.size
        self.role.observations.pack_rows(observations, env, 1, self.draft.out)
        if infos is not None:
            item.info_at = self.put_info(infos[env])
        return 0

    cdef int step(self, Record record, Item* commands, Py_ssize_t count) except -1:
        cdef Column column = self.role.actions.column(self.size)
        cdef Cursor cursor
        cdef Py_ssize_t env, index = 0
        cdef uint32_t offset
        for env in range(self.size):
            offset = commands[0].data_at  # any valid action does for a filler step
            if index < count and commands[index].agent == env:
                offset = commands[index].data_at
                index += 1
            record.seek(&cursor, offset)
            column.read(&cursor, 1)
        actions = column.finish()
        if not self.advance(actions):  # nobody is left to ask for the next step
            self.entry_flags |= FILLER
            self.advance(actions)
        return self.run_probe()

    cdef bint advance(self, actions) except -1:
        """Step the host once. True if any of its envs can act afterwards."""
        observations, rewards, terminated, truncated, infos, finals = self.driver.step(actions)
        observations = self.conform(self.role.observations, observations, "observation")
        rewards = self.conform(rewards_layout, rewards, "reward")
        terminated = self.conform(flags_layout, terminated, "terminated")
        truncated = self.conform(flags_layout, truncated, "truncated")
        cdef double* reward = <double*>cnp.PyArray_DATA(rewards)
        cdef char* ended = cnp.PyArray_BYTES(terminated)
        cdef char* cut = cnp.PyArray_BYTES(truncated)
        cdef Py_ssize_t env
        cdef Life life
        cdef Item* item
        cdef bint anybody = False
        for env in range(self.size):
            life = self.lives[env]
            if life is not None:
                item = self.report(life)
                if not self.settle(item, life, reward[env], ended[env] != 0, cut[env] != 0):
                    item.flags |= EPISODE_OVER
                    self.lives[env] = None
                if item.flags & ALIVE or finals is None:
                    self.show(item, env, observations, infos)
                else:
                    self.observe(item, life, finals[env][0], finals[env][1])
            if self.lives[env] is None and (life is None or finals is not None):
                self.start(env, observations, infos)
            anybody |= self.lives[env] is not None
        return anybody
