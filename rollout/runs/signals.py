"""How Ctrl-C and SIGTERM reach a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rollout._os.interrupts import Deferral


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program handles it itself."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    ours = on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def letting_through(signals: Deferral) -> Iterator[None]:
    try:
        signals.open = True
        signals.check()
        yield
    finally:
        signals.open = False


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)
