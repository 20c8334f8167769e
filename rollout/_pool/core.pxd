cimport cython

from rollout._scheduler.delivery cimport Delivery
from rollout._scheduler.scheduler cimport Scheduler


@cython.final
cdef class Core:
    cdef readonly object settings, supervisor, env_table
    cdef readonly Scheduler scheduler
    cdef public double built_at
    cdef public object earlier_counts  # of the run that this one resumes

    cpdef by_role(self, dict values)
    cpdef bint gather(self, bint wait_all, timeout) except -1
    cdef bint gather_on(self, timeout) except -1
    cdef list deliver(self, Delivery delivery)
    cpdef list waiting(self)
