"""Slots with many rows: agents that act together or in turns, and a host of several envs."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint16_t, uint32_t

from rollout._codec.buffer cimport Cursor, put
from rollout._codec.layout cimport Column, Layout, Tensor
from rollout._protocol.record cimport (
    ALIVE,
    EPISODE_OVER,
    FILLER,
    MAX_AGENTS,
    MOVED,
    OUTCOME,
    UNPLAYED,
    Command,
    Item,
    Record,
)
from rollout._worker.slots cimport (
    Life,
    Role,
    Slot,
    as_flag,
    expect_tuple,
    game_flags,
    unpack_action,
)

from copy import deepcopy

import numpy as np

from rollout._codec import fit
from rollout._codec.values import dump
from rollout.drivers.monitors import hosted_monitors
from rollout.errors import Misfit

cnp.import_array()

cdef Layout rewards_layout = Tensor(np.float64, (), True), flags_layout = Tensor(np.bool_, ())
cdef str STEP_RESULT = "(observations, rewards, terminated, truncated, infos)"

cdef enum:
    MOST_EMPTY_GAMES = 1000  # in a row, that end before anybody has moved


cdef int check_count(Py_ssize_t count, str what) except -1:
    if not 1 <= count <= MAX_AGENTS:
        raise Misfit(f"expected 1 to {<int>MAX_AGENTS:,} {what}, found {count:,}")
    return 0


cdef inline object lookup(table, name, str what):
    try:
        return table[name]
    except (KeyError, IndexError, TypeError):
        raise Misfit(f"expected an entry in the {what}, found {fit.describe(table)}") from None


cdef class NamedSlot(Slot):
    """An env whose agents have names, die and join. Each new life takes the lowest free place."""

    cdef list lives  # by place; None where it is free

    cdef Life seat(self, name, Py_ssize_t place):
        """A new life, given that all places before `place` are taken."""
        cdef Life life
        while place < len(self.lives) and self.lives[place] is not None:
            place += 1
        if place == len(self.lives):
            check_count(place + 1, "agents")
            self.lives.append(None)
        self.lives[place] = life = self.new_life(place, name, self.role_of(self, place, name))
        try:
            life.packed_name = dump(name)
        except Misfit as misfit:
            raise misfit.within(f"agent {name!r}, ")
        return life

    cdef list places(self):
        return self.lives

    cdef int take_places(self, list lives) except -1:
        self.lives = lives
        return 0


@cython.final
cdef class AgentsSlot(NamedSlot):
    """All living agents act in every step."""

    cdef int begin(self, result) except -1:
        observations, infos = expect_tuple(result, 2, "(observations, infos)")
        check_count(len(observations), "agents")
        self.lives = []
        return self.admit(list(observations), observations, infos)

    cdef int admit(self, list names, observations, infos) except -1:
        cdef Py_ssize_t place = 0
        cdef Life life
        for name in names:
            life = self.seat(name, place)
            place = life.agent
            try:
                self.show(self.report(life), life, observations, infos)
            except Misfit as misfit:
                raise misfit.within(f"agent {name!r}, ")
        return 0

    cdef int show(self, Item* item, Life life, observations, infos) except -1:
        info = infos.get(life.name) if infos else None
        self.observe(item, life, lookup(observations, life.name, "observations"), info)
        return self.put_name(item, life)

    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1:
        cdef Py_ssize_t index, living = 0
        cdef Life life
        cdef Item* item
        cdef list acting = [self.lives[commands[index].agent] for index in range(count)]
        actions = {}
        for index in range(count):
            life = acting[index]
            actions[life.name] = unpack_action(life, record, &commands[index])
        observations, rewards, terminated, truncated, infos = expect_tuple(
            self.driver.step(actions), 5, STEP_RESULT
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
        self.annotate()
        return 0 if living else self.end_episode()


@cython.final
cdef class TurnsSlot(NamedSlot):
    """Only agents with an observation act. An outcome waits for its agent's next turn or end."""

    cdef dict living  # by name
    cdef set ended  # names, of this episode
    cdef int empty_games

    def saved(self):
        return Slot.saved(self) | {"ended": self.ended}

    def go_on(self, dict saved not None, dict rows not None):
        cdef Life life
        self.ended = saved["ended"]
        Slot.go_on(self, saved, rows)
        lives = [life for life in self.lives if life is not None]
        self.living = {life.name: life for life in lives}

    cdef int begin(self, result) except -1:
        self.lives, self.living, self.ended = [], {}, set()
        if self.play(result):
            self.empty_games = 0
            return 0
        check_count(len(self.lives), "agents")
        self.empty_games += 1
        if self.autoreset and self.empty_games == MOST_EMPTY_GAMES:
            raise Misfit(f"expected a move, found {self.empty_games} games in a row without one")
        return self.end_episode()

    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1:
        cdef Py_ssize_t index
        cdef Life life
        actions = {}
        for index in range(count):
            life = self.lives[commands[index].agent]
            actions[life.name] = unpack_action(life, record, &commands[index])
        self.frame_writer.count = 0  # it takes no offers, since `last_seen` has the frames too
        cdef bint goes_on = self.play(self.driver.step(actions))
        self.draft.item(self.kept_items).flags |= MOVED
        self.annotate()
        return 0 if goes_on else self.end_episode()

    cdef bint play(self, result) except -1:
        """Step on until it is somebody's turn. False if nobody is left."""
        while not self.take(expect_tuple(result, 5, STEP_RESULT)):
            if not self.living:
                return False
            result = self.driver.step({})
        return True

    cdef bint take(self, tuple result) except -1:
        """Report what one step brought. True if somebody is to act."""
        observations, rewards, terminated, truncated, infos = result
        cdef Life life
        cdef bint acts = False
        for name in rewards:
            if name not in self.living and name not in self.ended:
                self.admit(name)
        for name in observations:
            if name not in self.living:
                if name not in self.ended or not (terminated.get(name) or truncated.get(name)):
                    self.admit(name)
        try:
            for name, reward in rewards.items():
                life = self.living.get(name)
                if life is not None:
                    life.owed = life.owed + self.checked_reward(life.role, reward)
            for name in {**terminated, **truncated, **observations}:
                life = self.living.get(name)
                if life is None:
                    continue
                has_ended = as_flag(terminated.get(name), "terminated")
                is_cut = as_flag(truncated.get(name), "truncated")
                if has_ended or is_cut or name in observations:
                    acts |= self.show(life, observations, has_ended, is_cut, infos)
        except Misfit as misfit:
            raise misfit.within(f"agent {name!r}, ")
        return acts

    cdef int admit(self, name) except -1:
        cdef Life life = self.seat(name, 0)
        life.owed = 0.0
        self.living[name] = life
        return 0

    cdef bint show(self, Life life, observations, bint terminated, bint truncated, infos) except -1:
        """Write the item of an agent whose turn or end has come. True if it is to act."""
        cdef Item* item = self.report(life)
        cdef bint ends = terminated or truncated, has_moved = life.last_seen is not None
        if has_moved or ends:
            self.settle(item, life, life.owed, terminated, truncated)
            life.owed = 0.0
        if ends:
            self.lives[life.agent] = None
            del self.living[life.name]
            self.ended.add(life.name)
        if ends and not has_moved:
            item.flags ^= <uint16_t>(OUTCOME | UNPLAYED)
            item.step = 0
        elif life.name in observations:
            self.observe(item, life, observations[life.name], None)
            life.last_seen = self.draft.out.data[item.data_at:self.draft.out.size]
        else:
            item.data_at = self.draft.out.size
            put(self.draft.out, <const char*>life.last_seen, len(life.last_seen))
        if infos:
            item.info_at = self.put_info(infos.get(life.name))
        self.put_name(item, life)
        return not ends


@cython.final
cdef class HostSlot(Slot):
    """A batched env. Its envs travel as the agents of one entry."""

    cdef list lives  # by env; None between an episode's end and the filler step
    cdef list monitors  # by env
    cdef Role role
    cdef Py_ssize_t size
    cdef list held  # ends whose outcomes wait until the host has shown when it resets

    def saved(self):
        if self.held:
            raise TypeError("the host has yet to show when it resets; declare its autoreset_mode")
        return Slot.saved(self) | {"monitors": self.monitors}

    def go_on(self, dict saved not None, dict rows not None):
        self.monitors = saved["monitors"]
        Slot.go_on(self, saved, rows)

    cdef list places(self):
        return self.lives

    cdef int take_places(self, list lives) except -1:
        self.lives, self.size, self.held = lives, len(lives), []
        self.role = self.role_of(self, 0, 0)
        return 0

    cdef int begin(self, result) except -1:
        cdef Py_ssize_t env
        observations, infos = expect_tuple(result, 2, "(observations, infos)")
        check_count(self.driver.size, "envs in one host")
        self.take_places([None] * self.driver.size)
        if self.monitors is None:
            self.monitors = hosted_monitors(self.driver)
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
        if self.monitors[env] is not None:
            self.monitors[env].note_reset()
        self.lives[env] = life = self.new_life(env, 0, self.role)
        return self.show(self.report(life), env, observations, infos)

    cdef int show(self, Item* item, Py_ssize_t env, observations, infos) except -1:
        item.data_at = self.draft.out.size
        self.role.unframed.pack_rows(observations, env, 1, self.draft.out)
        if self.role.frames is not None:
            self.frame_writer.write(self.role.frames, item, self.draft)
        if infos is not None:
            item.info_at = self.put_info(infos[env])
        return 0

    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1:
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
        return self.annotate()

    cdef bint advance(self, actions) except -1:
        """Step the host once. True if any of its envs can act afterwards."""
        observations, rewards, terminated, truncated, infos, finals = self.driver.step(actions)
        observations = self.conform(self.role.observations, observations, "observation")
        vectors = None
        if cnp.PyArray_Check(rewards) and cnp.PyArray_NDIM(rewards) == 2 and rewards.shape[1] > 1:
            vectors, rewards = rewards, rewards[:, 0]
        rewards = self.conform(rewards_layout, rewards, "reward")
        terminated = self.conform(flags_layout, terminated, "terminated")
        truncated = self.conform(flags_layout, truncated, "truncated")
        cdef double* reward = <double*>cnp.PyArray_DATA(rewards)
        cdef char* ended = cnp.PyArray_BYTES(terminated)
        cdef char* cut = cnp.PyArray_BYTES(truncated)
        cdef Py_ssize_t env
        cdef Life life
        cdef Item* item
        cdef bint anybody = False, holds = finals is None and self.driver.unsure_of_resets
        if self.held:
            self.release_held()
        for env in range(self.size):
            life = self.lives[env]
            paid = reward[env] if vectors is None else vectors[env]
            if life is not None and holds and (ended[env] or cut[env]):
                row = self.role.observations.unstack(observations, self.size)[env]
                end = deepcopy((paid, ended[env] != 0, cut[env] != 0, row, infos and infos[env]))
                self.held.append((life, *end))
                self.lives[env] = None
                self.entry_flags |= MOVED
            elif life is not None:
                item = self.report(life)
                if not self.settle(item, life, paid, ended[env] != 0, cut[env] != 0):
                    item.flags |= EPISODE_OVER | game_flags(self.monitors[env])
                    self.lives[env] = None
                if item.flags & ALIVE or finals is None:
                    self.show(item, env, observations, infos)
                else:
                    self.observe(item, life, finals[env][0], finals[env][1])
            if self.lives[env] is None and (life is None or finals is not None):
                self.start(env, observations, infos)
            anybody |= self.lives[env] is not None
        return anybody

    cdef int release_held(self) except -1:
        cdef Life life
        cdef Item* item
        for life, reward, terminated, truncated, observation, info in self.held:
            item = self.report(life)
            self.settle(item, life, reward, terminated, truncated)
            item.flags |= EPISODE_OVER | game_flags(self.monitors[life.agent])
            self.observe(item, life, observation, info)
        self.held = []
        self.entry_flags |= MOVED
        return 0
