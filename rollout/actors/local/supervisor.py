"""Starts and ends local actors, and waits for their messages."""

import time
import warnings
import weakref
from collections import deque
from typing import Any

from rollout._codec.blocks import keep_spares
from rollout._inheritance import log_relay
from rollout._os import mailbox
from rollout._os.interrupts import Deferral
from rollout._os.mailbox import SharedBytes
from rollout._os.signals import LEAVE_SIGNAL
from rollout._scheduler import forks
from rollout.actors.local.cpus import Share
from rollout.actors.local.handle import LocalHandle, Reference
from rollout.actors.local.launcher import Launcher
from rollout.actors.local.main import Setup
from rollout.actors.local.parcels import Parcel
from rollout.actors.spec import ActorSpec
from rollout.actors.supervisor import Check, Settings, Supervisor

_CLOSE_SECONDS = 3.0  # after which actors that are closing must show that they still answer
_STATS_SECONDS = 0.25  # for an actor to come to the end of a batch
_EXIT_SECONDS = 2.0  # for an actor's exit handlers, or to get out of building its pool


class LocalSupervisor(Supervisor[LocalHandle]):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._launcher = Launcher()
        self._files = weakref.WeakSet[SharedBytes]()
        self._notices = deque[Warning | log_relay.Logged]()

    def create(
        self, spec: ActorSpec, share: Share, start_method: str, step_timeout: float | None
    ) -> None:
        self.actors += (LocalHandle(index, step_timeout) for index in range(self.settings.actors))
        self._launcher.open(spec, start_method)
        keep_spares(True)  # as a pool does, for the rollouts' memory
        self._spec = Setup(share, log_relay.export(), self._launcher.places)

    def put(self, value: Any) -> Parcel:
        parcel = Parcel.of(value, shared=True)
        assert isinstance(parcel.content, SharedBytes)
        self._files.add(parcel.content)
        return parcel

    def within(self, seconds: float, references: list[Reference], enough: int) -> set[Reference]:
        deadline, left = time.monotonic() + seconds, seconds
        while True:
            for actor in self.actors:
                actor.listen(self._notices.append, check_process=left <= 0)
            self._pass_on_notices()
            ready = {reference for reference in references if reference.outcome is not None}
            if len(ready) >= enough or left <= 0:
                return ready
            mailbox.wait([actor.running[1] for actor in self.actors if actor.running], left)
            left = deadline - time.monotonic()

    def refresh_stats(self) -> None:
        for actor in self.running:
            if not actor.accesses:
                actor.access(None)
        self.receive_accesses(_STATS_SECONDS)

    def _place(self, actors: list[LocalHandle], check: Check) -> None:
        for actor in actors:
            try:
                actor.running = actor.running or self._launcher.launch()
            except OSError as error:
                return self._give_up(actor, f"{actor} could not be started: {error}")

    def _end(self) -> list[Exception]:
        """After a Ctrl-C, the actors are killed with no more waiting."""
        with Deferral() as deferral:
            try:
                errors = self._close_pools(_CLOSE_SECONDS, deferral.check)
                self._let_exit(deferral.check)
            finally:
                for actor in self.actors:
                    actor.reap()
                self._launcher.close()
                for file in list(self._files):
                    file.close()
                keep_spares(bool(forks.owned))
        return errors

    def _let_exit(self, check: Check) -> None:
        for actor in self.actors:
            if actor.running:
                actor.running[0].send_signal(LEAVE_SIGNAL)
        deadline = time.monotonic() + _EXIT_SECONDS
        while (left := deadline - time.monotonic()) > 0 and any(a.running for a in self.actors):
            check()
            mailbox.wait([actor.running[1] for actor in self.actors if actor.running], left)
            self.within(0, [], 0)

    def _pass_on_notices(self) -> None:
        while self._notices:
            if isinstance(notice := self._notices.popleft(), Warning):
                warnings.warn(notice, stacklevel=1)
            else:
                log_relay.deliver(notice)
