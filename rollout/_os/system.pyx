"""System calls that not every build of Python offers."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.stdio cimport _IONBF, fflush, setvbuf, stdout

from rollout._os.calls cimport become_subreaper, kill_at_parents_end, open_bell, open_memory_file


cdef int checked(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result


def memory_file():
    return checked(open_memory_file())


def bell():
    return checked(open_bell())


def adopt_orphans():
    """Descendants that lose their parent become our children, unless a sandbox forbids it."""
    become_subreaper()


def die_with_parent():
    """Get SIGKILL when the parent ends, unless a sandbox forbids it."""
    kill_at_parents_end()


def flush_c_streams():
    fflush(NULL)


def unbuffer_c_stdout():
    setvbuf(stdout, NULL, _IONBF, 0)
