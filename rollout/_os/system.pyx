"""System calls that not every build of Python offers."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdio cimport _IONBF, fflush, setvbuf, stdout
from posix.mman cimport PROT_READ, mprotect

from rollout._os cimport calls

PORTABLE = calls.PORTABLE
NO_SIGPIPE = calls.MSG_NOSIGNAL  # a Python that was built for an old macOS lacks it


cdef int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def memfd():
    return checked(calls.open_memfd())


def eventfd():
    return checked(calls.open_eventfd())


def adopt_orphans():
    """Descendants that lose their parent become our children. False if a sandbox forbids it."""
    return calls.become_subreaper() == 0


def die_with_parent(int parent):
    """Get SIGKILL when the parent ends, unless a sandbox forbids it."""
    calls.kill_at_end_of(parent)


def make_read_only(size_t start, size_t stop):
    mprotect(<void*>start, stop - start, PROT_READ)


def flush_c_streams():
    fflush(NULL)


def unbuffer_c_stdout():
    setvbuf(stdout, NULL, _IONBF, 0)
