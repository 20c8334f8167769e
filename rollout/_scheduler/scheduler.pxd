cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from rollout._scheduler.batch_sizer cimport BatchSizer
from rollout._scheduler.delivery cimport Delivery
from rollout._scheduler.outbox cimport Outbox
from rollout._scheduler.state cimport WorkerLink
from rollout._shm cimport Doorbell


@cython.final
cdef class Scheduler:
    cdef readonly Doorbell doorbell
    cdef readonly BatchSizer sizer
    cdef readonly list links
    cdef readonly dict envs  # by env id, in order
    cdef readonly list observations, actions  # layouts, by role
    cdef readonly list formats  # the same
    cdef public list roles  # their names; None without roles
    cdef public int64_t horizon  # envs whose clock has reached it are kept out of batches
    cdef public list parked  # envs that wait to move to another worker
    cdef public bint attention  # something needs the selector loop's Python side
    cdef public object refusal  # the error that every call raises from now on
    cdef public bint unstarted  # some envs were never reset
    cdef public object run_inline  # does the workers' work, where there are no workers
    cdef list pending_steps  # in the order they were sent
    cdef list last  # the envs of the last batch
    cdef Outbox outbox
    cdef int32_t agent_indices
    cdef bint lock_step
    cdef int64_t next_check, rest_until
    cdef unsigned long thread
    cdef int depth

    cpdef check_thread(self)
    cpdef poll(self)
    cdef int land(self, WorkerLink link, uint64_t count) except -1
    cpdef bint ask(self, bint lock_step, timeout=*) except -1
    cpdef Py_ssize_t missing(self) except -1
    cdef Py_ssize_t wanted(self) noexcept
    cpdef Delivery peek(self)
    cpdef Delivery peek_waiting(self)
    cpdef Delivery peek_living(self)
    cdef list with_leaving(self)
    cdef int forget_gone(self) except -1
    cpdef restart_clocks(self)
    cpdef dict turn_clocks(self)
    cdef send_checked(self, list checked)
    cdef int send(self, env_ids, list actions, list checked) except -1
    cdef list by_role(self, actions)
