"""What the parent knows of each env (Book), process step (Flight) and worker (Lane)."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint16_t
from libc.stdlib cimport calloc, free, qsort

from rollout._bytes cimport Buffer, corrupt, put
from rollout._record cimport (
    ALIVE,
    FILLER,
    ITEMS,
    LAST,
    MAX_AGENTS,
    OUTCOME,
    Draft,
    Item,
    Record,
    read_record,
)
from rollout._shm cimport Channel


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)


@cython.final
cdef class Group:
    """Envs of one worker whose commands travel together."""


@cython.final
cdef class Book:
    def __cinit__(self, int env_id, int size, bint hosted, int index):
        self.env_id = env_id
        self.size = size
        self.hosted = hosted
        self.index = index
        self.seats = Buffer()

    @property
    def lane(self):
        return self.group.lane

    @property
    def env_ids(self):
        return range(self.env_id, self.env_id + self.size)


cdef inline int32_t seat_of(Book book, int32_t agent, int32_t* seats) except -1:
    while book.seats.size <= 4 * <size_t>agent:
        put(book.seats, seats, 4)
        seats[0] += 1
    return (<int32_t*>book.seats.data)[agent]


@cython.final
cdef class Flight:
    def __dealloc__(self):
        free(self.entries)


cdef Flight new_flight(list books):
    """Give each book a new ticket, which supersedes what is already under way for it."""
    cdef Flight flight = Flight.__new__(Flight)
    cdef Py_ssize_t index
    cdef Book book
    flight.books = books
    flight.entries = <Entry*>calloc(len(books), sizeof(Entry))
    if flight.entries == NULL:
        raise MemoryError
    for index in range(len(books)):
        book = <Book>books[index]
        book.ticket += 1
        book.state = FLYING
        flight.entries[index].ticket = book.ticket
    return flight


@cython.final
cdef class Lane:
    def __cinit__(self, Channel channel not None, int groups):
        cdef Group group
        self.channel = channel
        self.owed = []
        self.lent = []
        self.roles = Buffer()
        self.groups = [Group() for _ in range(groups)]
        for group in self.groups:
            group.lane = self
            group.draft = Draft(Buffer())

    def adopt(self, Book book not None, Py_ssize_t group):
        book.group = self.groups[group % len(self.groups)]

    def add_role(self, uint16_t number):
        put(self.roles, &number, 2)

    @property
    def in_flight(self):
        return len(self.owed)

    @property
    def unanswered(self):
        """Process steps that the worker has not published yet."""
        return len(self.owed) - min(self.channel.results.available(), <size_t>len(self.owed))

    def detach(self):
        """Copy out of the ring whatever is still in use."""
        self.reclaim(0)

    def close(self):
        """Give up on what is owed, and let go of the shared memory."""
        cdef Flight flight
        cdef Group group
        self.reclaim(0)
        for flight in self.owed:
            flight.gone = True
        for group in self.groups:
            group.lane = None
        self.owed = []
        self.halted = True
        self.channel.close()

    cdef int make_room(self) except -1:
        self.channel.commands.size = 0
        return self.channel.commands.grow(self.outgoing)

    cdef Flight launch(self, Group group):
        group.draft.publish(self.channel.commands, ITEMS, 0)
        cdef Flight flight = new_flight(group.books)
        self.owed.append(flight)
        return flight

    cdef Flight land(self, int32_t* seats):
        """Read the next result, and put the pool's ids, seats and clocks in its items."""
        if not self.owed:
            corrupt("nobody asked for it")
        cdef Flight flight = self.owed[0]
        cdef Record record = read_record(self.channel.results)
        cdef Py_ssize_t index, position
        cdef Entry* entry
        cdef Item* item
        cdef Book book
        self.check(flight, record)
        for index in range(len(flight.books)):
            book = <Book>flight.books[index]
            entry = &flight.entries[index]
            if entry.flags & OUTCOME:
                book.t += 2 if entry.flags & FILLER else 1
            for position in range(entry.count):
                item = &entry.items[position]
                item.t = book.t
                item.seat = seat_of(book, item.agent, seats)
                item.env = book.env_id
                if book.hosted:
                    item.env += item.agent
                    item.agent = 0
            if entry.count > 1 and not book.hosted:
                sort_by_agent(entry.items, entry.count)
        flight.record = record
        del self.owed[0]
        self.lent.append(record)
        self.process_steps += 1
        self.busy_ns += record.header.busy_ns
        # Each group has a record in its books, one in the caller's batch and one that just landed.
        self.reclaim(3 * len(self.groups) + 1)
        return flight

    cdef int check(self, Flight flight, Record record) except -1:
        """Split `record` into the entries that `flight` expects, trusting nothing in it."""
        cdef Item* item = record.items
        cdef Item* end = record.items + record.header.items
        cdef Entry* entry
        cdef Book book
        cdef Py_ssize_t index
        for index in range(len(flight.books)):
            book = <Book>flight.books[index]
            entry = &flight.entries[index]
            entry.items = item
            entry.flags = 0
            while not entry.flags & LAST:
                if item == end:
                    corrupt("an env is missing from it")
                if not 0 <= item.agent < (book.size if book.hosted else MAX_AGENTS):
                    corrupt("it names an agent that cannot exist")
                if item.flags & (ALIVE | OUTCOME):
                    if 2 * <size_t>item.role >= self.roles.size:
                        corrupt("it names an unknown role")
                    item.role = (<uint16_t*>self.roles.data)[item.role]
                    if item.data_at > record.size or item.step < 0:
                        corrupt("an observation lies outside it")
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
        while self.lent:
            in_use = references(PyList_GET_ITEM(self.lent, 0)) > 1
            if in_use and len(self.lent) <= most:
                break
            record = self.lent[0]
            if in_use:
                record.detach()
            self.channel.results.release(record.place)
            del self.lent[0]
        return 0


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
