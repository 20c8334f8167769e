"""Rings, semaphore and doorbell in shared memory. Knows bytes, not envs."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from rollout._codec.buffer cimport Cursor, Writer, corrupt, put
from rollout._os.calls cimport (
    PORTABLE,
    await_bell,
    discard_pages,
    full_fence,
    increment,
    listen_to,
    load_acquire,
    now_ns,
    poll_again,
    replace_if,
    ring_bell,
    sleep_on,
    store_release,
    swap,
    wake_on,
)
from rollout._os.mappings cimport closed, map_shared, unmap

from rollout.errors import Misfit
from rollout._os import fstat
from rollout._os.backend import files
from rollout._os.segments import create_segment, reserve


# Precedes each record and says where it is: next in line, at the start, or in a larger region.
cdef struct Link:
    uint32_t order
    uint32_t size
    uint64_t offset


cdef enum:
    CONTROL_BYTES = 4096
    SEGMENT_BYTES = CONTROL_BYTES + (RINGS << HOME_ORDER)
    OFFSET_BITS = 48  # a place is a region's order above an offset

cdef size_t max_record_bytes = 1ULL << 31
assert sizeof(Counter) == sizeof(Activity) == 128 and sizeof(Control) <= CONTROL_BYTES


cdef inline size_t footprint(size_t size) noexcept:
    """The bytes that a record takes, with the link that follows it."""
    return ((size + 15) & ~<size_t>15) + sizeof(Link)


cdef inline int64_t overflow_offset(int ring, unsigned order) noexcept:
    # Regions of size s lie in [4s, 7s), so no two overlap and nobody has to allocate.
    return <int64_t>(4 + ring) << order


@cython.final
cdef class Mapping:
    """Unmaps when the last ring or record that points into it is gone."""

    def __cinit__(self, int fd, int64_t offset, size_t size):
        self.data = map_shared(fd, offset, size)
        self.size = size

    def __dealloc__(self):
        unmap(self.data, self.size)


@cython.final
cdef class Ring(Writer):
    """Records of any size, in order, from one writer to one reader.

    The writer builds each record in place and never waits: when there is no room, the ring moves
    to a region of at least twice the size. So two processes cannot block each other by writing.
    """

    def __cinit__(self, Mapping home not None, int overflow, int number):
        self.counters = &(<Control*>home.data).rings[number]
        self.number = number
        self.overflow = overflow
        self.mappings = [home]
        self.order = HOME_ORDER
        self.oldest_order = HOME_ORDER + 1
        self.link = self.regions[HOME_ORDER] = home.data + CONTROL_BYTES + (number << HOME_ORDER)
        self.head = sizeof(Link)

    def write(self, bytes message not None):
        self.begin()
        put(self, <const char*>message, len(message))
        self.publish()

    def take(self):
        """A copy of the next record, or None."""
        cdef Cursor record
        if not self.available():
            return None
        self.read(&record)
        message = record.at[:record.end - record.at]
        if len(message) >= RARE_BYTES:  # such as the bounds of a space of frames
            self.discard(self.place(), len(message))
        self.release(self.place())
        return message

    cdef int map_region(self, unsigned order, bint create) except -1:
        cdef int64_t offset = overflow_offset(self.number, order), size = 1LL << order
        if create:
            reserve(self.overflow, offset, size)
        elif fstat(self.overflow).st_size < offset + size:
            corrupt("it lies in a region that does not exist")
        cdef Mapping mapping = Mapping(self.overflow, offset, size)
        self.mappings.append(mapping)
        self.regions[order] = mapping.data
        self.order = order
        return 0

    cdef int begin(self) except -1:
        self.size = 0
        return self.grow(1)

    cdef int grow(self, size_t needed) except -1:
        """Find room for the unpublished record, and move there what it has so far."""
        if needed > max_record_bytes:
            raise Misfit(f"a record may hold {max_record_bytes:,} bytes, found {needed:,} or more")
        cdef uint64_t released = load_acquire(&self.counters.released.value)
        cdef size_t room = footprint(needed), start = self.head, stop = 1ULL << self.order
        cdef size_t tail = min(released & ((1ULL << OFFSET_BITS) - 1), stop)
        cdef unsigned order = self.order + 1
        if released >> OFFSET_BITS == self.order:  # else the reader has freed nothing here
            if tail >= start:
                stop = tail
            elif stop - start < room:
                start, stop = 0, tail
        if stop - start < room:
            while (1ULL << order) < 2 * room:
                order += 1
            if order > MAX_ORDER:
                raise MemoryError(f"more than {1ULL << MAX_ORDER:,} bytes wait in one ring")
            self.map_region(order, True)
            self.head = start = 0
            stop = 1ULL << order
        if self.size:
            memmove(self.regions[self.order] + start, self.data, self.size)
        self.data = self.regions[self.order] + start
        self.capacity = min((stop & ~<size_t>15) - start - sizeof(Link), max_record_bytes)
        return 0

    cdef int publish(self) except -1:
        cdef Link link = Link(self.order, self.size, self.data - self.regions[self.order])
        memcpy(self.link, &link, sizeof(Link))
        self.advance(link.offset, link.size)
        store_release(&self.counters.published.value, self.count)
        return 0

    cdef void advance(self, size_t start, size_t size) noexcept:
        self.head = start + footprint(size)
        self.link = self.regions[self.order] + self.head - sizeof(Link)
        self.count += 1

    cdef uint64_t available(self) noexcept nogil:
        return load_acquire(&self.counters.published.value) - self.count

    cdef int read(self, Cursor* record) except -1:
        """Point at the next record, which stays valid until a place after it is released."""
        cdef Link link
        memcpy(&link, self.link, sizeof(Link))  # checked as a copy, which nobody else can change
        if not self.order <= link.order <= MAX_ORDER:
            corrupt("its link names no region")
        cdef uint64_t region_size = 1ULL << link.order
        if link.offset % 16 or link.offset > region_size:
            corrupt("it starts outside its ring")
        if footprint(link.size) > region_size - link.offset:
            corrupt("it ends outside its ring")
        if link.order != self.order:
            self.map_region(link.order, False)
        record.at = self.regions[self.order] + link.offset
        record.end = record.at + link.size
        self.advance(link.offset, link.size)
        return 0

    cdef uint64_t place(self) noexcept:
        return <uint64_t>self.order << OFFSET_BITS | (self.head - sizeof(Link))

    cdef void discard(self, uint64_t place, size_t size) noexcept:
        """Free the pages of that many bytes before `place`, which is not yet released."""
        cdef int64_t stop = place & ((1ULL << OFFSET_BITS) - 1)
        stop += overflow_offset(self.number, place >> OFFSET_BITS)
        discard_pages(self.overflow, stop - size, size)

    cdef void release(self, uint64_t place) noexcept:
        cdef unsigned order
        store_release(&self.counters.released.value, place)
        while self.oldest_order < place >> OFFSET_BITS:
            order = self.oldest_order
            discard_pages(self.overflow, overflow_offset(self.number, order), 1LL << order)
            self.oldest_order += 1


@cython.final
cdef class Channel:
    """All that one worker shares with the parent. Give the descriptors to attach to it.

    The semaphore is one futex word. glibc aborts the process that posts to a damaged sem_t, and
    a worker must not be able to end the trainer. The portable back end adds a bell to the word.
    """

    def __cinit__(self, int segment=-1, int overflow=-1, int bell=-1):
        self.segment = self.overflow = self.bell = -1  # in case one of them cannot be opened
        self.segment = segment if segment >= 0 else create_segment(SEGMENT_BYTES)
        self.overflow = overflow if overflow >= 0 else files.memory_file()
        self.bell = files.bell() if PORTABLE and segment < 0 else bell
        self.mapping = Mapping(self.segment, 0, SEGMENT_BYTES)
        self.control = <Control*>self.mapping.data
        self.commands = Ring(self.mapping, self.overflow, 0)
        self.results = Ring(self.mapping, self.overflow, 1)
        self.replies = Ring(self.mapping, self.overflow, 2)

    def __dealloc__(self):
        self.close_descriptors()

    cdef void close_descriptors(self) noexcept:
        self.segment, self.overflow = closed(self.segment), closed(self.overflow)
        self.bell = closed(self.bell)

    @property
    def descriptors(self):
        return [fd for fd in (self.segment, self.overflow, self.bell) if fd >= 0]

    def close_segment(self):
        """Save a descriptor, once the worker has its own. The mapping stays."""
        self.segment = closed(self.segment)

    def close(self):
        self.close_descriptors()
        self.commands.overflow = self.results.overflow = self.replies.overflow = -1

    cpdef wake(self):
        """Post the semaphore, after publishing a command."""
        full_fence()
        if load_acquire(&self.control.asleep.value) and swap(&self.control.asleep.value, 0):
            wake_on(&self.control.asleep.value, self.bell)

    cpdef bint wait(self, int64_t spin_ns, int64_t sleep_ns) except -1:
        """Poll for a command, then sleep. False if none has come."""
        cdef int64_t deadline
        if self.commands.available():
            return True
        with nogil:
            deadline = now_ns() + spin_ns
            while not self.commands.available() and poll_again(deadline, &self.rest_until):
                pass
            if not self.commands.available():
                store_release(&self.control.asleep.value, 1)
                full_fence()  # pairs with wake(): one of us sees the other's store
                if not self.commands.available():
                    sleep_on(&self.control.asleep.value, self.bell, sleep_ns)
                store_release(&self.control.asleep.value, 0)
        PyErr_CheckSignals()
        return self.commands.available() != 0

    @property
    def activity(self):
        """The worker's count of calls, and the env and phase that it is in."""
        cdef Activity* activity = &self.control.activity
        return activity.calls, activity.env, activity.phase

    def note(self, uint64_t env, uint64_t phase):
        self.control.activity.calls += 1
        self.control.activity.env = env
        self.control.activity.phase = phase

    def set_spin(self, uint64_t nanoseconds):
        store_release(&self.control.spin_ns.value, nanoseconds)

    def set_cpu(self, cpu, bint onto=True):
        """Where the worker steps its envs: on this CPU, off it, or for None anywhere."""
        cdef int64_t coded = 0 if cpu is None else (cpu + 1) * (1 if onto else -1)
        store_release(&self.control.cpu.value, coded)

    def drain(self):
        store_release(&self.control.draining.value, 1)


@cython.final
cdef class Doorbell:
    """Shared by all workers. Only the one that completes the parent's count makes a system call."""

    def __cinit__(self, int segment=-1, int descriptor=-1):
        self.segment = self.bell = self.listener = -1  # in case one of them cannot be opened
        self.segment = segment if segment >= 0 else create_segment(sizeof(DoorbellState))
        self.bell = descriptor if descriptor >= 0 else files.bell()
        if descriptor < 0:
            self.listener = listen_to(self.bell)
            if self.listener < 0:
                PyErr_SetFromErrno(OSError)
        self.mapping = Mapping(self.segment, 0, sizeof(DoorbellState))
        self.shared = <DoorbellState*>self.mapping.data

    def __dealloc__(self):
        self.close_descriptors()

    def close(self):
        self.close_descriptors()

    cdef void close_descriptors(self) noexcept:
        self.segment, self.bell = closed(self.segment), closed(self.bell)
        self.listener = closed(self.listener)

    def ring(self):
        ring_bell(self.bell)

    cpdef announce(self):
        """Count a process step, after publishing it."""
        cdef uint64_t arrived = increment(&self.shared.arrived.value)
        full_fence()
        cdef uint64_t wanted = load_acquire(&self.shared.wanted.value)
        if 0 < wanted <= arrived and swap(&self.shared.wanted.value, 0):
            ring_bell(self.bell)

    cpdef mark(self):
        """Note the count, before looking at the rings."""
        self.marked = load_acquire(&self.shared.arrived.value)

    cpdef bint arm(self, uint64_t missing) noexcept:
        """Ask for a ring `missing` process steps after the mark. False if they have come."""
        store_release(&self.shared.wanted.value, self.marked + missing)
        full_fence()  # pairs with announce(): one of us sees the other's store
        if load_acquire(&self.shared.arrived.value) - self.marked < missing:
            return True
        store_release(&self.shared.wanted.value, 0)
        return False

    def sleep(self, double seconds):
        """In the parent, until the bell rings or a signal comes. Returns whether it has rung."""
        cdef bint rung
        with nogil:
            rung = await_bell(self.listener, <int64_t>(seconds * 1e9))
        PyErr_CheckSignals()
        return rung

    def claim_launch(self, double spacing):
        """Seconds until this caller's turn, where turns are `spacing` seconds apart."""
        cdef uint64_t free_at, turn, gap = <uint64_t>(spacing * 1e9)
        while True:
            free_at = load_acquire(&self.shared.next_launch.value)
            turn = max(free_at, <uint64_t>now_ns())
            if replace_if(&self.shared.next_launch.value, free_at, turn + gap):
                return max(0, <int64_t>turn - now_ns()) / 1e9
