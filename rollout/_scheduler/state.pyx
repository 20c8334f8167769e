"""What the caller knows of each env, process step and worker."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint16_t
from libc.stdlib cimport calloc, free, qsort

from rollout._codec.buffer cimport Buffer, corrupt, put
from rollout._data.targets cimport Targets
from rollout._protocol.record cimport (
    ALIVE,
    COMMANDS,
    FILLER,
    ITEMS,
    LAST,
    MAX_AGENTS,
    MOVED,
    OUTCOME,
    UNPLAYED,
    Draft,
    Item,
    Record,
    read_record,
)
from rollout._shm cimport RARE_BYTES, Channel


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)


@cython.final
cdef class Group:
    """Envs of one worker whose commands travel together."""


@cython.final
cdef class EnvState:
    def __cinit__(self, int env_id, int size, bint hosted, int index):
        self.env_id = env_id
        self.size = size
        self.hosted = hosted
        self.index = index
        self.agent_indices = Buffer()

    @property
    def link(self):
        return self.group.link

    @property
    def env_ids(self):
        return range(self.env_id, self.env_id + self.size)


@cython.final
@cython.no_gc
cdef class Idle:
    """An agent of a turn-based env that has acted, and whose next turn has not come."""


cdef inline int32_t index_of(EnvState env, int32_t agent, int32_t* agent_indices) except -1:
    while env.agent_indices.size <= 4 * <size_t>agent:
        put(env.agent_indices, agent_indices, 4)
        agent_indices[0] += 1
    return (<int32_t*>env.agent_indices.data)[agent]


@cython.final
cdef class PendingStep:
    def __dealloc__(self):
        free(self.entries)


cdef PendingStep new_pending_step(list envs):
    """Give each env a new ticket, which supersedes what is already under way for it."""
    cdef PendingStep pending = PendingStep.__new__(PendingStep)
    cdef Py_ssize_t index
    cdef EnvState env
    pending.envs, pending.groups = envs, 1
    pending.entries = <Entry*>calloc(len(envs), sizeof(Entry))
    if pending.entries == NULL:
        raise MemoryError
    for index in range(len(envs)):
        env = <EnvState>PyList_GET_ITEM(envs, index)
        env.ticket += 1
        env.state = IN_FLIGHT
        pending.entries[index].ticket = env.ticket
    return pending


@cython.final
cdef class WorkerLink:
    def __cinit__(self, Channel channel not None, int groups):
        cdef Group group
        self.channel = channel
        self.awaited = []
        self.in_ring = []
        self.roles = Buffer()
        self.groups = [Group() for _ in range(groups)]
        for group in self.groups:
            group.link = self
            group.draft = Draft(Buffer())

    def adopt(self, EnvState env not None, Py_ssize_t group):
        env.group = self.groups[group % len(self.groups)]

    def add_role(self, uint16_t number):
        put(self.roles, &number, 2)

    @property
    def in_flight(self):
        return len(self.awaited)

    @property
    def unanswered(self):
        """Process steps that the worker has not published yet."""
        return len(self.awaited) - min(self.channel.results.available(), <size_t>len(self.awaited))

    def detach(self):
        """Copy out of the ring whatever is still in use."""
        self.reclaim(0)

    def close(self):
        """Give up on what is awaited, and let go of the shared memory."""
        cdef PendingStep pending
        cdef Group group
        self.reclaim(0)
        for pending in self.awaited:
            pending.gone = True
        for group in self.groups:
            group.link = None
        self.awaited = []
        self.halted = True
        self.channel.close()

    cdef int own_role(self, uint16_t role) noexcept:
        """The worker's number for one of the pool's, or -1."""
        cdef int number
        for number in range(<int>(self.roles.size // 2)):
            if (<uint16_t*>self.roles.data)[number] == role:
                return number
        return -1

    cdef int make_room(self) except -1:
        self.channel.commands.size = 0
        return self.channel.commands.grow(self.outgoing)

    cdef PendingStep launch(self, Group group):
        group.draft.publish(self.channel.commands, COMMANDS, 0)
        cdef PendingStep pending = new_pending_step(group.envs)
        pending.targets = group.targets
        pending.groups += group.guest is not None
        self.awaited.append(pending)
        return pending

    cdef PendingStep land(self, int32_t* agent_indices):
        """Read the next result, and put the pool's ids, agent indices and clocks in its items."""
        if not self.awaited:
            corrupt("nobody asked for it")
        cdef PendingStep pending = self.awaited[0]
        cdef Record record = read_record(self.channel.results, sizeof(Item))
        cdef Py_ssize_t index, position
        cdef Entry* entry
        cdef Item* item
        cdef EnvState env
        self.check(pending, record)
        for index in range(len(pending.envs)):
            env = <EnvState>PyList_GET_ITEM(pending.envs, index)
            entry = &pending.entries[index]
            if entry.flags & (OUTCOME | MOVED):
                env.t += 2 if entry.flags & FILLER else 1
            for position in range(entry.count):
                item = &entry.items[position]
                item.t = env.t
                item.agent_index = index_of(env, item.agent, agent_indices)
                item.env = env.env_id
                if env.hosted:
                    item.env += item.agent
                    item.agent = 0
            if entry.count > 1 and not env.hosted:
                sort_by_agent(entry.items, entry.count)
        pending.record, record.targets = record, pending.targets
        del self.awaited[0]
        self.in_ring.append(record)
        self.process_steps += pending.groups
        self.busy_ns += record.header.busy_ns
        # For each group: the record that its envs wait on, the caller's batch, and the newest.
        self.reclaim(3 * len(self.groups) + 1)
        return pending

    cdef int check(self, PendingStep pending, Record record) except -1:
        """Split `record` into the entries that `pending` expects, trusting nothing in it."""
        cdef Item* item = record.items
        cdef Item* end = record.items + record.header.items
        cdef Entry* entry
        cdef EnvState env
        cdef Py_ssize_t index
        for index in range(len(pending.envs)):
            env = <EnvState>PyList_GET_ITEM(pending.envs, index)
            entry = &pending.entries[index]
            entry.items = item
            entry.flags = 0
            while not entry.flags & LAST:
                if item == end:
                    corrupt("an env is missing from it")
                if not 0 <= item.agent < (env.size if env.hosted else MAX_AGENTS):
                    corrupt("it names an agent that cannot exist")
                if item.flags & (ALIVE | OUTCOME | UNPLAYED):
                    if 2 * <size_t>item.role >= self.roles.size:
                        corrupt("it names an unknown role")
                    item.role = (<uint16_t*>self.roles.data)[item.role]
                    if item.data_at > record.size or item.step < 0:
                        corrupt("an observation lies outside it")
                    if item.target and not was_offered(pending.targets, item):
                        corrupt("it names a row that was not offered")
                entry.flags |= item.flags
                item += 1
            entry.count = item - entry.items
        if item != end or record.header.kind != ITEMS:
            corrupt("it holds more than was asked for")
        return 0

    cdef int reclaim(self, Py_ssize_t most) except -1:
        """Free the ring of records that nobody uses, and of the oldest beyond `most`."""
        cdef Record record
        cdef bint in_use
        while self.in_ring:
            in_use = references(PyList_GET_ITEM(self.in_ring, 0)) > 1
            if in_use and len(self.in_ring) <= most:
                break
            record = self.in_ring[0]
            if in_use:
                record.detach()
            if record.size >= RARE_BYTES and is_bypassed(self.in_ring[len(self.in_ring) - 1]):
                self.channel.results.discard(record.place, record.size)
            self.channel.results.release(record.place)
            del self.in_ring[0]
        return 0


cdef inline bint is_bypassed(Record latest) noexcept:
    """Whether frames go to blocks, so that the ring is large only for the ends of episodes."""
    return latest.targets is not None and latest.size < RARE_BYTES


cdef inline bint was_offered(Targets targets, Item* item) noexcept:
    if targets is None or item.target > targets.count:
        return False
    return targets.numbered(item.target).role == item.role


cdef int by_agent(const void* left, const void* right) noexcept nogil:
    cdef const Item* one = <Item*>left
    cdef const Item* other = <Item*>right
    if one.agent != other.agent:
        return one.agent - other.agent
    return (other.flags & OUTCOME) - (one.flags & OUTCOME)


cdef void sort_by_agent(Item* items, Py_ssize_t count) noexcept:
    """A worker writes outcomes, then new lives, which may fill gaps between them."""
    cdef Py_ssize_t index
    for index in range(1, count):
        if items[index].agent < items[index - 1].agent:
            qsort(items, count, sizeof(Item), by_agent)
            return
