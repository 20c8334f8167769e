"""A local actor's process and mailbox, as the learner has them."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from rollout._os.mailbox import Mailbox
from rollout._os.process import Process
from rollout._os.signals import exit_in_words
from rollout._os.suspension import Suspension
from rollout.actors.actor_handle import ActorHandle, ActorTraceback, Lost
from rollout.actors.local import parcels
from rollout.actors.local.parcels import NOTICE, Failure, Parcel
from rollout.errors import WorkerFailure


class Reference:
    """Where the answer to a call is put. If nobody holds it, the answer is dropped."""

    outcome: Parcel | Lost | None = None


class LocalHandle(ActorHandle):
    def __init__(self, index: int, step_timeout: float | None) -> None:
        super().__init__(index)
        self._step_timeout, self._suspension = step_timeout, Suspension()
        self.running: tuple[Process, Mailbox] | None = None
        self._loss = Lost("it has not been started")
        self._numbers = itertools.count(NOTICE + 1)
        self._awaited = weakref.WeakValueDictionary[int, Reference]()

    def send(self, method: str, *arguments: Any) -> Reference:
        reference = Reference()
        if self.running is None:
            reference.outcome = self._loss
        else:
            number = next(self._numbers)
            parcels.send(self.running[1], number, (method, arguments))
            self._awaited[number] = reference
        return reference

    def get(self, reference: Reference) -> Any:
        if isinstance(reference.outcome, Lost):
            raise Lost(*reference.outcome.args)
        assert reference.outcome is not None
        value = reference.outcome.unpack()
        if not isinstance(value, Failure):
            return value
        error, cause = value.rebuilt()
        if isinstance(error, WorkerFailure):  # its message has the traceback that matters
            raise error from cause
        raise error from ActorTraceback(f"in {self}\n{value.traceback}")

    def listen(self, notice: Callable[[Any], None], check_process: bool) -> None:
        """Take in what has come. A process's forks may keep its mailbox open after its end."""
        if self.running is not None:
            (process, mailbox), most = self.running, self._step_timeout
            ended = check_process and process.ended  # first, so that all its messages are in
            while received := parcels.receive(mailbox):
                number, parcel = received
                if number == NOTICE:
                    notice(parcel.unpack())
                elif (reference := self._awaited.pop(number, None)) is not None:
                    reference.outcome = parcel
            if ended or mailbox.ended:
                self.reap()
            elif check_process and most and self._suspension.seconds(process.pid) > most:
                self.reap(f"was stopped, and killed after step_timeout={most:g} s")

    def reap(self, how: str = "") -> None:
        """End the process, and all that it has started."""
        if self.running is not None:
            (process, mailbox), self.running = self.running, None
            mailbox.close()
            exitcode, stack = process.reap()
            self._loss = Lost(f"it {how or exit_in_words(exitcode)}\n\n{stack}".strip(), exitcode)
            while self._awaited:
                self._awaited.popitem()[1].outcome = self._loss
