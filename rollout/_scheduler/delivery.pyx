"""The tables of one batch. Building them changes no state; `commit` does, in one piece."""

cimport cython
from libc.stdint cimport int64_t

from rollout._scheduler.state cimport EnvState, Entry, PendingStep, State
from rollout._protocol.record cimport ALIVE, FAILED, OUTCOME, RESET, Item, Record
from rollout._data.rows cimport Rows, new_rows

from operator import itemgetter


cdef Delivery new_delivery(list layouts, Py_ssize_t expected):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.layouts = layouts
    delivery.envs = []
    delivery.acting = [new_rows(layout, expected) for layout in layouts]
    delivery.outcomes = [new_rows(layout, expected) for layout in layouts]
    return delivery


cdef int add_items(
    Delivery delivery, EnvState env, Record record, Item* items, Py_ssize_t count, int shown
) except -1:
    """Add the items that have the flags `shown` to the tables of those flags."""
    cdef Py_ssize_t index, before = delivery.rows
    cdef Item* item
    for index in range(count):
        item = &items[index]
        if item.flags & shown & OUTCOME:
            (<Rows>delivery.outcomes[item.role]).add(record, item)
        if item.flags & shown & ALIVE:
            (<Rows>delivery.acting[item.role]).add(record, item)
            delivery.rows += 1
    if delivery.rows > before:
        delivery.envs.append(env)
    return 0


cdef int add_entry(
    Delivery delivery, PendingStep pending, Py_ssize_t index, int64_t horizon
) except -1:
    cdef EnvState env = <EnvState>pending.envs[index]
    cdef Entry* entry = &pending.entries[index]
    cdef bint acts = entry.ticket == env.ticket and env.t < horizon and not env.held
    cdef int shown = OUTCOME | ALIVE if acts else OUTCOME
    return add_items(delivery, env, pending.record, entry.items, entry.count, shown)


cdef bint has_lives(EnvState env) noexcept:
    cdef Py_ssize_t index
    for index in range(env.count):
        if env.items[index].flags & ALIVE:
            return True
    return False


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
        return new_rows(self.layouts[role], 0) if self.cuts is None else self.cuts[role]

    @property
    def has_cuts(self):
        return self.cuts is not None

    @property
    def blank(self):
        """Whether later commands have superseded all that it would tell. Ask before `commit`."""
        if self.rows or any([(<Rows>rows).count for rows in self.outcomes]):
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
                env.items[index].t = env.t  # the clock may have been set back since it landed
            add_items(self, env, env.record, env.items, env.count, ALIVE)
        return 0

    cdef int add_landed(self, list pending_steps, bint in_env_order, int64_t horizon) except -1:
        cdef PendingStep pending
        cdef Py_ssize_t index
        self.pending_steps = pending_steps
        if not in_env_order or is_in_env_order(pending_steps):
            for pending in pending_steps:
                for index in range(len(pending.envs)):
                    add_entry(self, pending, index, horizon)
            return 0
        entries = [
            ((<EnvState>pending.envs[index]).env_id, pending, index)
            for pending in pending_steps
            for index in range(len(pending.envs))
        ]
        entries.sort(key=itemgetter(0))
        for _, pending, index in entries:
            add_entry(self, pending, index, horizon)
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
                env = <EnvState>pending.envs[index]
                entry = &pending.entries[index]
                if entry.flags & FAILED and not entry.flags & OUTCOME:
                    continue  # its agents count as alive until the replacement's reset cuts them
                if entry.flags & RESET:
                    self.cut_lives(env)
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
        for index in range(env.count):
            if env.items[index].flags & ALIVE:
                if self.cuts is None:
                    self.cuts = [new_rows(layout, 0) for layout in self.layouts]
                (<Rows>self.cuts[env.items[index].role]).add(env.record, &env.items[index])
        return 0
