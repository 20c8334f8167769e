"""The signals that a worker and its reaper use, and those that they leave to the trainer."""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollout._os.backend import processes
from rollout._os.interrupts import TRAINERS

KILL_SIGNAL = signal.SIGKILL
STACK_SIGNAL = processes.SPARE_SIGNALS[0]  # write your stack down
LEAVE_SIGNAL = processes.SPARE_SIGNALS[1]  # stop what you are doing, and close your envs


@contextmanager
def all_blocked() -> Iterator[None]:
    """A child that starts in here inherits the mask, and can lift it once it has its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def drop_handlers() -> None:
    """Forget those of the process that this one was forked from."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def ignore_the_trainers() -> None:
    """With handlers that do nothing, since SIG_IGN would last into the programs that envs start."""
    taken = [number for number in TRAINERS if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, do_nothing)
        signal.siginterrupt(number, False)
    forking = threading.local()

    def block() -> None:  # or a child that is terminated at once would miss it
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, taken)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number in taken:
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def write_stacks_to(descriptor: int) -> None:
    """At a crash, and when asked."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)


def exit_in_words(exitcode: int) -> str:
    try:
        return f"was killed by {signal.Signals(-exitcode).name}"
    except ValueError:
        return f"exited with code {exitcode}"


def on_leave(handler: Callable[[], object]) -> None:
    signal.signal(LEAVE_SIGNAL, lambda *_: handler())


def unblock_all() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def do_nothing(*_: Any) -> None:
    pass
