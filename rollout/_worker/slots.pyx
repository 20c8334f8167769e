"""One env in a worker: calls its driver, and writes what comes back as items."""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport INT64_MAX, uint32_t

from rollout._codec.buffer cimport put, put_count
from rollout._codec.frames cimport frames_of
from rollout._codec.layout cimport Layout
from rollout._protocol.record cimport (
    ALIVE,
    EPISODE_OVER,
    OUTCOME,
    PARKED,
    TERMINATED,
    TRUNCATED,
    VECTOR,
    Command,
    Item,
    Record,
)
from rollout._os.calls cimport load_acquire

from collections.abc import Mapping

import numpy as np

from rollout._codec import fit
from rollout._codec.values import dump
from rollout.drivers.monitors import monitor_of
from rollout.errors import Misfit

cdef object numpy_true = np.True_, numpy_false = np.False_
cdef tuple number_types = (int, np.floating, np.integer, np.bool_)


cdef tuple expect_tuple(result, Py_ssize_t size, str what):
    if type(result) is tuple and len(<tuple>result) == size:
        return <tuple>result
    if isinstance(result, (tuple, list)) and len(result) == size:
        return tuple(result)
    found = f"{len(result)} values" if isinstance(result, tuple) else fit.describe(result)
    raise Misfit(f"expected {what}, found {found}")


cdef bint as_flag(value, str name) except -1:
    if value is False or value is numpy_false or value is None:
        return False
    if value is True or value is numpy_true:
        return True
    try:
        return fit.single(value, "biuf", "true or false") != 0
    except Misfit as misfit:
        raise misfit.within(name)


cdef int check_large_reward(reward, dtype) except -1:
    if float(np.finfo(dtype).max) < abs(reward) < INFINITY:
        raise Misfit(f"expected a number that {dtype} can hold, found {reward!s}").within("reward")
    return 0


@cython.final
cdef class Role:
    """`on_reward_size(env, size)` is called when the first reward shows how many parts it has."""

    def __cinit__(
        self, int number, Layout observations not None, Layout actions not None, on_reward_size
    ):
        self.on_reward_size = on_reward_size
        self.number = number
        self.observations = observations
        self.actions = actions
        self.frames = frames_of(observations)
        self.unframed = observations if self.frames is None else self.frames.rest


@cython.final
cdef class Life:
    def saved(self):
        return self.id, self.step, self.total, self.totals, self.name, self.owed, self.last_seen


cdef class Slot:
    """What all shapes of env share. `role_of(slot, agent, name)` gives a new life's role."""

    def __init__(self, driver, int index, seed, first_life, bint autoreset, probe, role_of):
        self.driver = driver
        self.index = index
        self.seed = seed
        self.next_life = first_life
        self.autoreset = autoreset
        self.probe = probe
        self.role_of = role_of
        self.monitor = monitor_of(driver)

    cdef void enter(self, Phase phase) noexcept:
        self.control.activity.calls += 1
        self.control.activity.env = self.index
        self.control.activity.phase = phase
        self.kept_items = self.draft.count
        self.kept_bytes = self.draft.out.size

    cdef int reset(self, seed, options) except -1:
        self.enter(Phase.RESET)
        if seed is None and not self.started:
            seed = self.seed
        self.started = True
        self.begin(self.driver.reset(seed, options))
        if self.monitor is not None:
            self.monitor.note_reset()
        return self.annotate()

    cdef int begin(self, result) except -1:
        """Start the lives in what a reset returned."""
        raise NotImplementedError

    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1:
        raise NotImplementedError

    cdef list places(self):
        """The life in each, or None."""
        raise NotImplementedError

    cdef int take_places(self, list lives) except -1:
        raise NotImplementedError

    def saved(self):
        return {
            "lives": [life and life.saved() for life in self.places()] if self.started else None,
            "next_life": self.next_life,
            "seed": self.seed,
            "monitor": self.monitor,
        }

    def go_on(self, dict saved not None, dict rows not None):
        """Take up these lives, and show again the `rows` that they had reached."""
        cdef Life life
        cdef Item* item
        cdef list lives = []
        self.next_life, self.seed = saved["next_life"], saved["seed"]
        self.monitor = saved["monitor"]
        self.started = saved["lives"] is not None
        if not self.started:  # its worker had just been replaced
            self.reset(None, None)
            return
        for place, fields in enumerate(saved["lives"]):
            lives.append(fields and self.revive(place, fields, rows.get(fields[0], [None])[0]))
        self.take_places(lives)
        shown = [life for life in lives if life is not None and life.id in rows]
        for life in shown:
            item = self.report(life)
            item.step, item.total = life.step, life.total
            self.observe(item, life, rows[life.id][1], rows[life.id][2])
            if life.name != 0:
                self.put_name(item, life)
        self.annotate()
        for at, life in enumerate(shown if self.global_state is not None else ()):
            self.draft.item(self.kept_items + at).global_state_at = self.draft.out.size
            self.global_state.pack(rows[life.id][3], self.draft.out)  # an idle agent's is older

    def revive(self, int place, tuple fields not None, role_name):
        cdef Life life = Life.__new__(Life)
        life.id, life.step, life.total, life.totals, life.name, life.owed, life.last_seen = fields
        life.agent, life.packed_name = place, dump(life.name)
        life.role = self.role_of(self, place, life.name, role_name)
        if life.totals is not None:
            self.checked_reward(life.role, life.totals)  # which makes their size known
        return life

    cdef int put_name(self, Item* item, Life life) except -1:
        item.name_at = self.draft.out.size
        put_count(self.draft.out, len(life.packed_name))
        return put(self.draft.out, <const char*>life.packed_name, len(life.packed_name))

    cdef Life new_life(self, int agent, name, Role role):
        cdef Life life = Life.__new__(Life)
        life.id = self.next_life
        life.agent = agent
        life.name = name
        life.role = role
        self.next_life = 0 if self.next_life == INT64_MAX else self.next_life + 1
        return life

    cdef Item* report(self, Life life) except NULL:
        cdef Item* item = self.draft.add()
        item.life = life.id
        item.agent = life.agent
        item.role = life.role.number
        item.flags = ALIVE
        return item

    cdef int observe(self, Item* item, Life life, observation, info) except -1:
        item.data_at = self.draft.out.size
        try:
            life.role.unframed.pack(observation, self.draft.out)
            if life.role.frames is not None:
                self.frame_writer.write(life.role.frames, item, self.draft)
        except Misfit as misfit:
            raise misfit.within("observation")
        if info is not None and (type(info) is not dict or len(<dict>info)):
            item.info_at = self.put_info(info)
        return 0

    cdef uint32_t put_info(self, info) except? 1:
        if type(info) is not dict:
            if info is not None and not isinstance(info, Mapping):
                raise Misfit(f"expected a dict, found {fit.describe(info)}").within("info")
            info = dict(info or ())
        try:
            return self.draft.attach(info) if info else 0
        except Misfit as misfit:
            raise misfit.within("info")

    cdef bint settle(self, Item* item, Life life, reward, terminated, truncated) except -1:
        """Make `item` the outcome of an action. True if the life goes on."""
        if isinstance(reward, float) or isinstance(reward, number_types):
            item.reward = reward
            if life.role.reward_size != 1 and (life.role.reward_size or item.reward != 0):
                self.put_other_reward(item, life, reward)
            if fabs(item.reward) > FLT_MAX:
                check_large_reward(reward, np.dtype(self.driver.reward_dtype))
        else:
            self.put_other_reward(item, life, reward)
        life.step += 1
        life.total += item.reward
        item.step = life.step
        item.total = life.total
        item.flags = item.flags & VECTOR | OUTCOME
        if as_flag(terminated, "terminated"):
            item.flags |= TERMINATED
        if as_flag(truncated, "truncated"):
            item.flags |= TRUNCATED
        if item.flags & (TERMINATED | TRUNCATED):
            item.flags |= game_flags(self.monitor)
            return False
        item.flags |= ALIVE
        return True

    cdef int put_other_reward(self, Item* item, Life life, reward) except -1:
        cdef bytes doubles
        try:
            reward = self.checked_reward(life.role, reward)
        except Misfit:
            if not self.driver.object_rewards:
                raise
            item.reward = NAN
            item.reward_at = self.draft.attach(reward)
            return 0
        if life.role.reward_size <= 1:
            item.reward = reward
            if fabs(item.reward) > FLT_MAX:
                check_large_reward(reward, np.dtype(self.driver.reward_dtype))
            return 0
        if isinstance(reward, float):
            reward = np.zeros(life.role.reward_size)
        life.totals = reward if life.totals is None else life.totals + reward
        doubles = reward.tobytes() + life.totals.tobytes()
        item.flags |= VECTOR
        item.reward_at = self.draft.out.size
        return put(self.draft.out, <const char*>doubles, len(doubles))

    cdef object checked_reward(self, Role role, reward):
        """A float or a new array. A plain 0 suits any role, as envs give it for "nothing"."""
        cdef Py_ssize_t size = 1
        if isinstance(reward, float) or isinstance(reward, number_types):
            value = float(reward)
        else:
            try:
                value = fit.reward(reward, self.driver.vector_rewards)
            except Misfit as misfit:
                raise misfit.within("reward")
            size = 1 if isinstance(value, float) else len(value)
        if size == role.reward_size or (size == 1 and value == 0):
            return value
        if role.reward_size:
            problem = f"expected {fit.numbers(role.reward_size)} as before"
            raise Misfit(f"{problem}, found {fit.describe(reward)}").within("reward")
        role.reward_size = size
        role.on_reward_size(self.index, size)
        return value

    cdef int put_global_state(self) except -1:
        cdef Py_ssize_t index
        cdef uint32_t offset = self.draft.out.size
        try:
            self.global_state.pack(self.driver.global_state(), self.draft.out)
        except Misfit as misfit:
            raise misfit.within("state()")
        for index in range(self.kept_items, self.draft.count):
            self.draft.item(index).global_state_at = offset
        return 0

    cdef int annotate(self) except -1:
        """Attach the global state and the probe's result to this phase's items."""
        cdef Py_ssize_t index
        cdef uint32_t offset
        if self.global_state is not None:
            self.put_global_state()
        if self.probe is None:
            return 0
        try:
            offset = self.draft.attach(self.probe(self.driver.env))
        except Misfit as misfit:
            raise misfit.within("probe")
        for index in range(self.kept_items, self.draft.count):
            self.draft.item(index).probe_at = offset
        return 0

    cdef int end_episode(self) except -1:
        cdef Py_ssize_t index
        for index in range(self.kept_items, self.draft.count):
            self.draft.item(index).flags |= EPISODE_OVER
        if self.autoreset and load_acquire(&self.control.draining.value):
            self.entry_flags |= PARKED
        elif self.autoreset:
            self.reset(None, None)
        return 0


@cython.final
cdef class SingleSlot(Slot):
    """An env with one agent."""

    cdef Life life
    cdef object step_env

    cdef list places(self):
        return [self.life]

    cdef int take_places(self, list lives) except -1:
        self.life, self.step_env = lives[0], self.driver.step
        return 0

    cdef int begin(self, result) except -1:
        observation, info = expect_tuple(result, 2, "(observation, info)")
        self.step_env = self.driver.step
        self.life = self.new_life(0, 0, self.role_of(self, 0, 0))
        return self.observe(self.report(self.life), self.life, observation, info)

    cdef int step(self, Record record, Command* commands, Py_ssize_t count) except -1:
        cdef Life life = self.life
        cdef tuple result = expect_tuple(
            self.step_env(unpack_action(life, record, commands)),
            5,
            "(observation, reward, terminated, truncated, info)",
        )
        cdef Item* item = self.report(life)
        cdef bint alive = self.settle(item, life, result[1], result[2], result[3])
        self.observe(item, life, result[0], result[4])
        self.annotate()
        return 0 if alive else self.end_episode()
