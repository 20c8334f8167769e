"""A call that may never return, as Ray's do on a cluster that has stopped answering."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class AbandonableCall:
    """Its thread starts at once, since Python 3.12 starts none while it exits."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._go = threading.Event()
        self._outcome: Future[Any] = Future()
        threading.Thread(target=self._work, args=[function], name="rollout", daemon=True).start()

    def run(self, seconds: float) -> Any:
        """What the function returns or raises, or `concurrent.futures.TimeoutError`."""
        self._go.set()
        return self._outcome.result(seconds)

    def _work(self, function: Callable[[], Any]) -> None:
        self._go.wait()
        try:
            self._outcome.set_result(function())
        except BaseException as error:
            self._outcome.set_exception(error)
