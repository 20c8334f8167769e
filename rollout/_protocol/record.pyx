"""The one record format, for commands and results alike."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from rollout._codec.buffer cimport Buffer, Cursor, Writer, corrupt, extend, put, take
from rollout._shm cimport Ring
from rollout._codec.values cimport load, put_value, take_blob


@cython.final
cdef class Draft:
    """A record under construction, in a ring or on the heap."""

    def __cinit__(self, Writer out not None):
        self.out = out
        self.items = Buffer()

    cdef int begin(self) except -1:
        self.rewind(0, 0)
        if isinstance(self.out, Ring):
            (<Ring>self.out).begin()
        extend(self.out, sizeof(Header))
        return 0

    cdef uint32_t attach(self, value) except 0:
        """Write a self-describing value, and return its offset."""
        cdef uint32_t offset = self.out.size
        put_value(self.out, value)
        return offset

    cdef void rewind(self, Py_ssize_t count, size_t size) noexcept:
        self.count = count
        self.items.size = count * sizeof(Item)
        self.out.size = size

    cdef int publish(self, Ring ring, Kind kind, uint64_t busy_ns) except -1:
        cdef Header header = Header(kind, self.count, ring.count, busy_ns)
        if ring is not self.out:
            ring.begin()
            put(ring, self.out.data, self.out.size)
        put(ring, self.items.data, self.items.size)
        memcpy(ring.data, &header, sizeof(Header))
        return ring.publish()


def write_message(Ring ring not None, message):
    """Queue a Python value among a ring's records."""
    cdef Draft draft = Draft(ring)
    draft.begin()
    draft.attach(message)
    draft.publish(ring, MESSAGE, 0)


@cython.final
@cython.no_gc
cdef class Record:
    """A record that was read. Its values stay in the ring until `detach` copies them out."""

    def __dealloc__(self):
        free(self.items)

    cdef int detach(self) except -1:
        if isinstance(self.keeper, Ring):
            self.keeper = self.data[:self.size]
            self.data = <bytes>self.keeper
        return 0

    cdef bytes blob(self, uint32_t offset):
        cdef Cursor cursor
        if not offset:
            return b""
        self.seek(&cursor, offset)
        return take_blob(&cursor)


cdef Record read_record(Ring ring, size_t item_size):
    cdef Cursor cursor
    cdef Record record = Record.__new__(Record)
    ring.read(&cursor)
    record.keeper = ring
    record.place = ring.place()
    record.data = cursor.at
    memcpy(&record.header, take(&cursor, sizeof(Header)), sizeof(Header))
    if record.header.serial != ring.count - 1:
        corrupt("it is out of order")
    cdef size_t table_size = record.header.items * item_size
    take(&cursor, table_size)  # there must be room for it
    record.size = cursor.end - record.data - table_size
    record.items = <Item*>malloc(table_size + 1)
    if record.items == NULL:
        raise MemoryError(f"cannot allocate {table_size:,} bytes")
    memcpy(record.items, record.data + record.size, table_size)
    return record


def read_message(Ring ring not None):
    """The value that `write_message` queued, which must be next in the ring."""
    cdef Record record = read_record(ring, sizeof(Item))
    message = record.blob(sizeof(Header))
    ring.release(record.place)
    return load(message)
