cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint64_t

from rollout._bytes cimport Buffer
from rollout._record cimport Draft, Item, Record
from rollout._shm cimport Channel


cpdef enum State:
    FRESH  # never reset
    FLYING
    WAITING
    FINISHED
    REMOVED


cdef struct Entry:  # one env's share of a flight
    uint64_t ticket  # of its command; if the book has a later one, nobody may act on this entry
    Item* items
    int32_t count
    uint16_t flags  # of all its items


cdef class Lane


@cython.final
cdef class Group:
    cdef Lane lane
    cdef Draft draft  # the commands being prepared
    cdef list books  # whose commands those are, or None


@cython.final
cdef class Book:
    cdef readonly int32_t env_id  # the first, for a host
    cdef readonly int32_t size  # env ids that it covers
    cdef readonly int32_t index  # within its worker
    cdef readonly bint hosted
    cdef readonly State state
    cdef Group group
    cdef uint64_t ticket  # counts its commands
    cdef uint64_t stamp  # marks it as seen, within one call
    cdef int64_t t
    cdef public bint held  # keep its rows out of batches
    cdef Record record  # the latest delivered entry, which lists the agents that are alive
    cdef Item* items
    cdef int32_t count
    cdef Buffer seats  # by agent


@cython.final
cdef class Flight:
    cdef list books
    cdef Entry* entries
    cdef Record record  # None until it lands
    cdef bint gone  # delivered, or lost with its worker


@cython.final
cdef class Lane:
    cdef readonly Channel channel
    cdef list groups
    cdef list owed  # flights, oldest first
    cdef list lent  # records that still occupy the ring, oldest first
    cdef size_t outgoing  # bytes of the commands being prepared
    cdef Buffer roles  # the pool's number for each of the worker's
    cdef public bint halted  # its worker failed: land nothing until it is gone
    cdef public object damage  # the CorruptRecord that halted it
    cdef public bint deaf  # its rings are damaged, so nothing in them counts
    cdef readonly uint64_t process_steps, busy_ns

    cdef int make_room(self) except -1
    cdef Flight launch(self, Group group)
    cdef Flight land(self, int32_t* seats)
    cdef int check(self, Flight flight, Record record) except -1
    cdef int reclaim(self, Py_ssize_t most) except -1


cdef Flight new_flight(list books)
