"""Every system call, /proc read and signal. It knows nothing of envs.

What differs between systems is in `linux` and `portable`, of which `backend` chooses one.
It runs in every process: the caller, the fork server, the reapers and the workers.
"""

from os import _exit as exit_now
from os import dup, fstat, register_at_fork, truncate, utime

# POSIX calls that need no wrapper.
__all__ = ["dup", "exit_now", "fstat", "register_at_fork", "truncate", "utime"]
