"""Holds Ctrl-C back while state is being changed."""

import signal
import threading
import time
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
        if threading.current_thread() is threading.main_thread():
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
                if signal.getsignal(number) == self._receive:  # else the policy has set its own
                    signal.signal(number, handler)
        finally:
            self.open = True
        self.check()

    def check(self) -> None:
        while self._held:
            number = self._held.pop()
            self._handlers[number](number, None)

    def _take(self, number: int) -> None:
        handler = signal.getsignal(number)
        outer = getattr(handler, "__self__", None)
        if callable(handler) and (not isinstance(outer, Deferral) or outer.open):
            self._handlers[number] = handler
            signal.signal(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        if number not in self._held:
            self._held.append(number)
        if self.open or time.monotonic() - self._held_since > _INSIST_SECONDS:
            self.check()
