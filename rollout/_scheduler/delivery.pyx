"""The tables of one batch. Building them changes no state; `commit` does, in one piece."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from libc.stdint cimport int64_t

from rollout._scheduler.state cimport EnvState, Entry, Idle, PendingStep, State
from rollout._protocol.record cimport ALIVE, FAILED, MOVED, OUTCOME, RESET, UNPLAYED, Item, Record
from rollout._data.rows cimport Rows, new_rows

from operator import itemgetter


cdef Delivery new_delivery(list formats, Py_ssize_t expected):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.formats = formats
    delivery.envs = []
    delivery.acting = [new_rows(each, expected) for each in formats]
    delivery.outcomes = [new_rows(each, expected) for each in formats]
    return delivery


cdef inline int add_items(
    Delivery delivery, Record record, Item* items, Py_ssize_t count, int shown
) except -1:
    """Add the items that have the flags `shown` to the tables of those flags. 1 if any acts."""
    cdef Py_ssize_t index, before = delivery.rows
    cdef Item* item
    for index in range(count):
        item = &items[index]
        if item.flags & shown & OUTCOME:
            (<Rows>PyList_GET_ITEM(delivery.outcomes, item.role)).add(record, item)
        if item.flags & shown & ALIVE:
            (<Rows>PyList_GET_ITEM(delivery.acting, item.role)).add(record, item)
            delivery.rows += 1
    return delivery.rows > before


cdef int add_entries(
    Delivery delivery, PendingStep pending, Py_ssize_t start, Py_ssize_t stop, int64_t horizon
) except -1:
    cdef Record record = pending.record
    cdef Py_ssize_t index
    cdef EnvState env
    cdef Entry* entry
    cdef int shown
    for index in range(start, stop):
        env, entry = <EnvState>PyList_GET_ITEM(pending.envs, index), &pending.entries[index]
        shown = OUTCOME
        if entry.ticket == env.ticket and env.t < horizon and not env.held:
            shown |= ALIVE
        if entry.flags & UNPLAYED:
            add_unplayed(delivery, record, entry)
        if not add_items(delivery, record, entry.items, entry.count, shown):
            if start < index:
                delivery.envs += pending.envs[start:index]  # in runs, which is quicker
            start = index + 1
    if start < stop:
        delivery.envs += pending.envs[start:stop]
    return 0


cdef int add_unplayed(Delivery delivery, Record record, Entry* entry) except -1:
    cdef Py_ssize_t index
    cdef Item* item
    if delivery.unplayed_lives is None:
        delivery.unplayed_lives = [new_rows(each, 0) for each in delivery.formats]
    for index in range(entry.count):
        item = &entry.items[index]
        if item.flags & UNPLAYED:
            (<Rows>delivery.unplayed_lives[item.role]).add(record, item)
    return 0


cdef int pass_turn(EnvState env, Entry* entry) except -1:
    """Those who acted are idle, until an entry has their outcome."""
    cdef Py_ssize_t index
    cdef Idle idle
    if env.idle is None:
        env.idle = {}
    for index in range(env.count):
        if env.items[index].flags & ALIVE:
            env.idle[env.items[index].agent_index] = idle = Idle.__new__(Idle)
            idle.record, idle.item = env.record, &env.items[index]
    for index in range(entry.count):
        if entry.items[index].flags & OUTCOME:
            env.idle.pop(entry.items[index].agent_index, None)
    return 0


cdef bint has_lives(EnvState env) noexcept:
    cdef Py_ssize_t index
    for index in range(env.count):
        if env.items[index].flags & ALIVE:
            return True
    return env.idle is not None and len(env.idle) > 0


cdef bint is_in_env_order(list pending_steps) noexcept:
    cdef int previous = -1
    for pending in pending_steps:
        for env in (<PendingStep>pending).envs:
            if (<EnvState>env).env_id < previous:
                return False
            previous = (<EnvState>env).env_id
    return True


@cython.final
cdef class Delivery:
    def cut(self, Py_ssize_t role):
        """The last observations of the lives that ended with no final step."""
        return new_rows(self.formats[role], 0) if self.cuts is None else self.cuts[role]

    def unplayed(self, Py_ssize_t role):
        """The ends of the lives that never acted."""
        return self.unplayed_lives[role] if self.has_unplayed else new_rows(self.formats[role], 0)

    @property
    def has_unplayed(self):
        return self.unplayed_lives is not None

    @property
    def has_cuts(self):
        return self.cuts is not None

    @property
    def blank(self):
        """Whether later commands have superseded all that it would tell. Ask before `commit`."""
        if self.rows or any([(<Rows>rows).count for rows in self.outcomes]):
            return False
        if self.has_unplayed:
            return False
        for pending in self.pending_steps:
            for env in (<PendingStep>pending).envs:
                if has_lives(env):  # which its reset cuts
                    return False
        return True

    cdef int add_env(self, EnvState env, int64_t horizon) except -1:
        cdef Py_ssize_t index
        if env.t < horizon:
            for index in range(env.count):
                if env.items[index].flags & ALIVE:
                    env.items[index].t = env.t  # the clock may have been set back since it landed
            if add_items(self, env.record, env.items, env.count, ALIVE):
                self.envs.append(env)
        return 0

    cdef int add_landed(self, list pending_steps, bint in_env_order, int64_t horizon) except -1:
        cdef PendingStep pending
        cdef Py_ssize_t index
        self.pending_steps = pending_steps
        if not in_env_order or is_in_env_order(pending_steps):
            for pending in pending_steps:
                add_entries(self, pending, 0, len(pending.envs), horizon)
            return 0
        entries = [
            ((<EnvState>pending.envs[index]).env_id, pending, index)
            for pending in pending_steps
            for index in range(len(pending.envs))
        ]
        entries.sort(key=itemgetter(0))
        for _, pending, index in entries:
            add_entries(self, pending, index, index + 1, horizon)
        return 0

    cdef int add_idle(self, EnvState env) except -1:
        cdef Idle idle
        for idle in env.idle.values():
            (<Rows>self.acting[idle.item.role]).add(idle.record, idle.item)
        return 0

    cdef int commit(self) except -1:
        cdef PendingStep pending
        cdef EnvState env
        cdef Entry* entry
        cdef Py_ssize_t index, position
        cdef bint alive
        for pending in self.pending_steps:
            pending.gone = True
            for index in range(len(pending.envs)):
                env = <EnvState>PyList_GET_ITEM(pending.envs, index)
                entry = &pending.entries[index]
                if entry.flags & FAILED and not entry.flags & OUTCOME:
                    continue  # its agents count as alive until the replacement's reset cuts them
                if entry.flags & RESET:
                    self.cut_lives(env)
                elif entry.flags & MOVED:
                    pass_turn(env, entry)
                env.record, env.items, env.count = pending.record, entry.items, entry.count
                alive = False
                for position in range(entry.count):
                    if entry.ticket != env.ticket and not entry.items[position].flags & OUTCOME:
                        entry.items[position].flags &= ~ALIVE  # a life that nobody ever saw
                    alive |= entry.items[position].flags & ALIVE
                if entry.ticket == env.ticket and env.state == State.IN_FLIGHT:
                    env.state = State.WAITING if alive else State.FINISHED
        self.pending_steps = None
        return 0

    cdef int cut_lives(self, EnvState env) except -1:
        cdef Py_ssize_t index
        cdef Idle idle
        for index in range(env.count):
            if env.items[index].flags & ALIVE:
                self.cut_life(env.record, &env.items[index])
        if env.idle:
            for idle in env.idle.values():
                self.cut_life(idle.record, idle.item)
            env.idle.clear()
        return 0

    cdef int cut_life(self, Record record, Item* item) except -1:
        if self.cuts is None:
            self.cuts = [new_rows(each, 0) for each in self.formats]
        return (<Rows>self.cuts[item.role]).add(record, item)
