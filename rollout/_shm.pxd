cimport cython
from libc.stdint cimport int64_t, uint64_t

from rollout._codec.buffer cimport Cursor, Writer


cdef enum:
    HOME_ORDER = 16  # a ring starts with 2**16 bytes
    MAX_ORDER = 34
    RINGS = 3
    RECORD_OVERHEAD = 32  # at most, for its link and padding
    RARE_BYTES = 16 << 20  # a record this large is worth discarding, if others are small


# A word with one writer, 128 bytes from the next, since CPUs fetch cache lines in pairs.
cdef struct Counter:
    uint64_t value
    char padding[120]


cdef struct RingCounters:
    Counter published  # records written; by the writer
    Counter released  # the place before which all is free again; by the reader


cdef struct Activity:  # by the worker; the parent only looks at it to explain trouble
    uint64_t calls  # counts calls into envs, so that standing still shows
    uint64_t env
    uint64_t phase
    char padding[104]


cdef struct Control:
    RingCounters rings[RINGS]
    Counter asleep  # the worker's semaphore
    Counter draining  # by the parent: end no more episodes with a reset
    Counter spin_ns  # by the parent: how long to poll before sleeping
    Counter cpu  # by the parent: 1 + the CPU to step on, its negative to keep off it, or 0
    Activity activity


cdef struct DoorbellState:
    Counter arrived  # process steps published, by all workers
    Counter wanted  # the count at which to wake the parent; 0 while it is awake
    Counter next_launch  # on the monotonic clock, in ns


@cython.final
cdef class Mapping:
    cdef char* data
    cdef size_t size


@cython.final
cdef class Ring(Writer):
    cdef RingCounters* counters
    cdef int number
    cdef int overflow  # the file that holds the larger regions
    cdef list mappings
    cdef char* regions[MAX_ORDER + 1]  # by order
    cdef unsigned order  # of the region in use
    cdef char* link  # where the next record's address goes
    cdef size_t head  # the offset after that link
    cdef readonly uint64_t count  # records written or read by this side
    cdef unsigned oldest_order  # of the regions that the reader has not given back

    cdef int map_region(self, unsigned order, bint create) except -1
    cdef int begin(self) except -1
    cdef int publish(self) except -1
    cdef void advance(self, size_t start, size_t size) noexcept
    cdef uint64_t available(self) noexcept nogil
    cdef int read(self, Cursor* record) except -1
    cdef uint64_t place(self) noexcept
    cdef void discard(self, uint64_t place, size_t size) noexcept
    cdef void release(self, uint64_t place) noexcept


@cython.final
cdef class Channel:
    cdef Control* control
    cdef Mapping mapping
    cdef readonly int segment, overflow
    cdef int bell
    cdef readonly Ring commands, results, replies
    cdef int64_t rest_until

    cdef void close_descriptors(self) noexcept
    cpdef wake(self)
    cpdef bint wait(self, int64_t spin_ns, int64_t sleep_ns) except -1


@cython.final
cdef class Doorbell:
    cdef DoorbellState* shared
    cdef Mapping mapping
    cdef readonly int segment, bell
    cdef int listener
    cdef uint64_t marked

    cdef void close_descriptors(self) noexcept
    cpdef announce(self)
    cpdef mark(self)
    cpdef bint arm(self, uint64_t missing) noexcept
