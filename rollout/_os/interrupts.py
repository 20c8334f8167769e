"""How Ctrl-C and SIGTERM reach the caller: held back while state is being changed."""

import _signal  # `signal` converts to enums, which takes longer than a step of a quick env
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_INSIST_SECONDS = 0.5  # a second Ctrl-C this long after a held one goes through


class Deferral:
    """Inside it, Python handlers of SIGINT and SIGTERM run only at `check`, or while `open`."""

    def __init__(self) -> None:
        self.open = True  # until all handlers are ours: one that is left behind must hold nothing
        self._handlers: dict[int, Any] = {}
        self._held: list[int] = []
        self._held_since = 0.0

    def __enter__(self) -> "Deferral":
        if _on_main_thread():
            try:
                self._take(signal.SIGTERM)
                self._take(signal.SIGINT)
            except BaseException:
                self.__exit__()
                raise
        self.open = False
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._receive:  # else the policy has set its own
                    _signal.signal(number, handler)
        finally:
            self.open = True
        self.check()

    def check(self) -> None:
        while self._held:
            number = self._held.pop()
            self._handlers[number](number, None)

    @contextmanager
    def letting_through(self) -> Iterator[None]:
        try:
            self.open = True
            self.check()
            yield
        finally:
            self.open = False

    def _take(self, number: int) -> None:
        handler = _signal.getsignal(number)
        outer = getattr(handler, "__self__", None)
        if callable(handler) and (not isinstance(outer, Deferral) or outer.open):
            self._handlers[number] = handler
            _signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        if number not in self._held:
            self._held.append(number)
        if self.open or time.monotonic() - self._held_since > _INSIST_SECONDS:
            self.check()


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program handles it itself."""
    ours = _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """Afterwards, put back the handler that the program had, if it had one."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and _on_main_thread():
            signal.signal(signal.SIGTERM, handler)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
