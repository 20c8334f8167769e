"""System calls that not every build of Python offers."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.signal cimport SIGKILL, SIGTERM
from libc.stdint cimport intptr_t
from posix.signal cimport kill, sigfillset, sigset_t
from posix.unistd cimport getpid, getppid, usleep

from rollout._sys cimport open_bell, open_memory_file, swap_subreaper


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)

cdef extern from "<signal.h>" nogil:
    int SIG_BLOCK
    int pthread_sigmask(int, const sigset_t*, sigset_t*)


cdef int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def memory_file():
    return checked(open_memory_file())


def bell():
    return checked(open_bell())


def adopt_orphans(bint wanted):
    """Set whether descendants that lose their parent become our children. Returns the old value."""
    return checked(swap_subreaper(wanted)) != 0


cdef void* follow(void* parent) noexcept nogil:
    cdef sigset_t everything
    sigfillset(&everything)
    pthread_sigmask(SIG_BLOCK, &everything, NULL)  # signals must interrupt the main thread
    while getppid() == <intptr_t>parent:
        usleep(250_000)
    kill(getpid(), SIGTERM)
    usleep(2_000_000)
    kill(-getpid(), SIGKILL)
    return NULL


def die_with(int parent):
    """Once `parent` is gone, send ourselves SIGTERM, and 2 s later SIGKILL to our process group.

    The watcher needs no GIL, so it also ends a worker that is stuck in C.
    """
    cdef pthread_t thread
    cdef int error = pthread_create(&thread, NULL, follow, <void*><intptr_t>parent)
    if error:
        raise OSError(error, "cannot start the thread that watches the parent")
