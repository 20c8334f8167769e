cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint64_t

from rollout._codec.buffer cimport Buffer
from rollout._data.targets cimport Targets
from rollout._protocol.record cimport Draft, Item, Record
from rollout._shm cimport Channel


cpdef enum State:
    FRESH  # never reset
    IN_FLIGHT
    WAITING
    FINISHED
    REMOVED


cdef struct Entry:  # one env's share of a process step
    uint64_t ticket  # of its command; if the env has a later one, nobody may act on this entry
    Item* items
    int32_t count
    uint16_t flags  # of all its items


cdef class WorkerLink


@cython.final
cdef class Group:
    cdef WorkerLink link
    cdef Draft draft  # the commands being prepared
    cdef list envs  # whose commands those are, or None
    cdef Targets targets  # that they offer, or None
    cdef Group guest  # another of the worker's, whose commands travel with these; or None


@cython.final
cdef class EnvState:
    cdef readonly int32_t env_id  # the first, for a host
    cdef readonly int32_t size  # env ids that it covers
    cdef readonly int32_t index  # within its worker
    cdef readonly bint hosted
    cdef readonly State state
    cdef Group group
    cdef uint64_t ticket  # counts its commands
    cdef uint64_t stamp  # marks it as seen, within one call
    cdef readonly int64_t t
    cdef public bint held  # keep its rows out of batches
    cdef Record record  # the latest delivered entry, which lists the agents that are alive
    cdef Item* items
    cdef int32_t count
    cdef Buffer agent_indices  # by agent
    cdef dict idle  # by agent index, those that await an outcome; None if none ever has


@cython.final
cdef class Idle:
    cdef Record record
    cdef Item* item  # what it acted on


@cython.final
cdef class PendingStep:
    cdef list envs
    cdef Entry* entries
    cdef Targets targets  # or None
    cdef int groups  # that travel in it
    cdef Record record  # None until it lands
    cdef bint gone  # delivered, or lost with its worker


@cython.final
cdef class WorkerLink:
    cdef readonly Channel channel
    cdef list groups
    cdef list awaited  # process steps, oldest first
    cdef list in_ring  # records that still occupy the ring, oldest first
    cdef size_t outgoing  # bytes of the commands being prepared
    cdef Buffer roles  # the pool's number for each of the worker's
    cdef public bint halted  # its worker failed: land nothing until it is gone
    cdef public object damage  # the CorruptRecord that halted it
    cdef public bint corrupted  # its rings are damaged, so nothing in them counts
    cdef readonly uint64_t process_steps, busy_ns

    cdef int own_role(self, uint16_t role) noexcept
    cdef int make_room(self) except -1
    cdef PendingStep launch(self, Group group)
    cdef PendingStep land(self, int32_t* agent_indices)
    cdef int check(self, PendingStep pending, Record record) except -1
    cdef int reclaim(self, Py_ssize_t most) except -1


cdef PendingStep new_pending_step(list envs)
