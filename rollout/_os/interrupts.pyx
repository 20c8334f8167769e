"""How Ctrl-C and its kin reach the caller: held back while state is being changed."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import os
import signal
import sys
import threading
import time
# `signal` converts to enums, which takes longer than a step of a quick env.
from _signal import getsignal, signal as set_handler
from contextlib import contextmanager

# Terminals and job schedulers send these to every process of a job.
TRAINERS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2

cdef double INSIST_SECONDS = 0.5  # a second Ctrl-C this long after a held one goes through
cdef tuple DEFERRED = tuple([number.value for number in reversed(TRAINERS)])
cdef unsigned long main_thread = threading.main_thread().ident  # asking takes a microsecond


@cython.final
cdef class Deferral:
    """Inside it, handlers of the trainer's signals run only at `check`, or while `open`."""

    def __cinit__(self):
        self.open = True  # until all handlers are ours: one that is left behind must hold nothing
        self.handlers, self.held = {}, []

    def __enter__(self):
        try:
            for number in DEFERRED:
                self.take(number)
        except BaseException:
            self.leave()
            raise
        self.open = False
        return self

    def __exit__(self, *error):
        self.leave()

    def __call__(self, number, frame):
        """The handler."""
        if not self.held:
            self.held_since = time.monotonic()
        if number not in self.held:
            self.held.append(number)
        if self.open or time.monotonic() - self.held_since > INSIST_SECONDS:
            self.check()

    cpdef check(self):
        while self.held:
            number = self.held.pop()
            self.handlers[number](number, None)

    @contextmanager
    def letting_through(self):
        try:
            self.open = True
            self.check()
            yield
        finally:
            self.open = False

    cdef int take(self, number) except -1:
        handler = getsignal(number)
        if isinstance(handler, Deferral) and not (<Deferral>handler).open:
            return 0
        if callable(handler) and on_main_thread():
            self.handlers[number] = handler
            set_handler(number, self)
        return 0

    cdef int leave(self) except -1:
        try:
            for number, handler in self.handlers.items():
                if getsignal(number) is self:  # else the policy has set its own
                    set_handler(number, handler)
        finally:
            self.open = True
        self.check()
        return 0


@contextmanager
def exit_on_sigterm():
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program handles it itself."""
    ours = on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def keeping_sigterm_handler():
    """Afterwards, put back the handler that the program had, if it had one."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and on_main_thread():
            signal.signal(signal.SIGTERM, handler)


cdef bint on_main_thread() except -1:
    return <unsigned long>PyThread_get_thread_ident() == main_thread


def _become_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=_become_main_thread)
