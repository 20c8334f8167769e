"""Looks after the workers: starts them, handles their failures, replaces them and ends them."""

import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from rollout._codec.blocks import keep_spares
from rollout._os.interrupts import Deferral
from rollout._pool.calls import Calls
from rollout._pool.launcher import Launcher
from rollout._pool.placement import Placement
from rollout._pool.replies import hear_replies
from rollout._pool.roles import Roles
from rollout._pool.settings import Settings
from rollout._pool.shard import Shard
from rollout._pool.watchdog import Watchdog
from rollout._pool.worker_handle import WorkerHandle, combined, envs_in_words
from rollout._scheduler import forks
from rollout._scheduler.scheduler import Scheduler
from rollout._scheduler.selector import Selector
from rollout._scheduler.state import EnvState, State, WorkerLink
from rollout.errors import RestartWarning, StallWarning, UsageError, WorkerFailure

_SETTLE_SECONDS = 0.3  # for other failures of the same moment to come in


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.scheduler = Scheduler()
        self.scheduler.roles = [] if settings.has_roles else None
        self.roles = Roles(self.scheduler)
        self.shards: list[Shard] = []
        self.launchers: list[Launcher] = []  # the first serves `add_workers` too, and so stays
        self.restarts = self.recycles = 0
        self._warnings: list[Warning] = []  # given only once our own state is in order
        workers: dict[WorkerLink, WorkerHandle] = {}
        self._workers = workers
        self.calls = Calls(lambda env: workers[env.link])
        self._watchdog = Watchdog(settings.step_timeout)
        self._placement = Placement(self.scheduler.sizer)
        self._selector = Selector(self.scheduler)
        if settings.inline:
            self.scheduler.run_inline = self._run_inline
        forks.owned.add(self.scheduler)
        keep_spares(True)

    def launch(self, shard: Shard) -> None:
        with Deferral():
            worker = WorkerHandle(shard, self.settings, self.scheduler.doorbell)
            shard.workers.append(worker)
            worker.link.channel.set_spin(self.scheduler.sizer.worker_spin_ns())
            self._workers[worker.link] = worker
            self.scheduler.links.append(worker.link)

    def wait(self, missing: Callable[[], int], timeout: float | None = None) -> bool:
        return self._selector.wait(missing, self.attend, timeout)

    def wait_while(self, unfinished: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for something other than a batch."""

        def missing() -> int:
            self.scheduler.poll()
            return int(bool(unfinished()))

        return self.wait(missing, timeout)

    def hand_over(self, envs: list[EnvState]) -> None:
        """Move these envs, which have nothing in flight, to the newest worker of their shard."""
        self._move_parked()  # before a reset can be sent after them
        self._move(envs)

    def attend(self) -> None:
        """The slow side of the selector loop. Raises what the caller has to know."""
        if self.scheduler.refusal is not None:  # closed by a signal handler
            raise self.scheduler.refusal
        with Deferral():
            self._listen()
            if self.scheduler.check_is_due():
                self._check()
            self._move_parked()
            for worker in list(self._workers.values()):
                if worker.has_unhandled_failure and worker.shard in self.shards:
                    self._handle(worker)
                if worker.ended:
                    self._retire(worker)
            self.scheduler.attention = bool(self.scheduler.parked)
            self._warn()
            self.calls.raise_unreported()

    def ask_to_leave(self, shards: list[Shard], hastily: bool = False) -> list[WorkerHandle]:
        """Ask these shards' workers to leave for good."""
        with Deferral():
            workers = [worker for shard in shards for worker in shard.workers]
            self.shards = [shard for shard in self.shards if shard not in shards]
            for worker in workers:
                worker.replace = False
                worker.leave(hastily)
        return workers

    def stop(self, shards: list[Shard], hastily: bool = False) -> list[WorkerFailure]:
        """End these shards' workers, in bounded time. Returns the errors of their envs' close()."""
        workers = self.ask_to_leave(shards, hastily)
        self._run_inline()
        while any(worker.link in self._workers for worker in workers):
            with Deferral():
                self._listen(0 if self.settings.inline else 0.002)
                for worker in workers:
                    worker.enforce_deadline()
                    if worker.ended and worker.link in self._workers:
                        self._retire(worker)
        with Deferral():
            used = {worker.shard.launcher for worker in self._workers.values()}
            for launcher in set(self.launchers[1:]) - used:
                self.launchers.remove(launcher)
                launcher.close()
        self._warn()
        return [error for worker in workers for error in worker.errors if error.phase == "close"]

    def close(self, hastily: bool = True) -> list[WorkerFailure]:
        """End all workers. After a Ctrl-C, they are killed with no more waiting."""
        if self.scheduler not in forks.owned:
            return []
        with Deferral() as deferral:
            self.scheduler.attention = True
            self.scheduler.refusal = UsageError("the pool is closed")
            try:
                deferral.open = True
                deferral.check()
                shards = list({worker.shard for worker in self._workers.values()})
                return self.stop(shards, hastily)
            finally:
                deferral.open = False
                left = [worker.shard for worker in self._workers.values()]
                for worker in self.ask_to_leave(left):
                    if worker.link in self._workers:
                        worker.reap()
                        self._retire(worker)
                while self.launchers:
                    self.launchers.pop().close()
                self.scheduler.close()
                forks.owned.discard(self.scheduler)
                keep_spares(bool(forks.owned))

    def _relaunch(self, shard: Shard) -> None:
        try:
            self.launch(shard)
        except WorkerFailure as error:  # its fork server is gone for good
            error.env_ids = shard.env_ids()
            self.scheduler.refusal = error
            raise

    def _warn(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=1)

    def _run_inline(self) -> None:
        for worker in self._workers.values() if self.settings.inline else ():
            worker.process.run()
            self.scheduler.attention |= worker.process.ended

    def _listen(self, pause: float = 0) -> None:
        if pause:
            time.sleep(pause)
        for worker in self._workers.values():
            ended = worker.ended or worker.process.ended  # first, so that all its replies are in
            hear_replies(worker, self.calls, self.roles)
            if ended:
                worker.reap()

    def _check(self) -> None:
        if self.settings.inline:
            return
        awaited = []
        for worker in list(self._workers.values()):
            worker.enforce_deadline()
            if worker.left_at is not None or worker.errors:
                continue
            if worker.busy or self.calls.awaits(worker):
                awaited.append(worker)
            elif worker is not worker.shard.workers[-1] and not worker.envs:
                worker.leave()
            if worker.shard.workers == [worker] and worker.exceeds(self.settings.max_worker_memory):
                self._recycle(worker)
        self._watchdog.check(awaited)
        self._placement.update(list(self._workers.values()))

    def _recycle(self, worker: WorkerHandle) -> None:
        """Start a successor, which takes over each env at the end of its episode."""
        self.recycles += 1
        self._warn_of_recycling(worker)
        if any(env.hosted for env in worker.envs):  # a host's episodes never all end at once
            worker.replace = True
            worker.leave()
        else:
            self._relaunch(worker.shard)
            worker.link.channel.drain()

    def _warn_of_recycling(self, worker: WorkerHandle) -> None:
        if worker.unkept:
            envs = envs_in_words(worker.shard.env_ids())
            message = f"the worker of {envs} is replaced for its memory"
            self._warnings.append(RestartWarning(f"{message}. {_dropped_calls(worker)}"))

    def _move(self, envs: list[EnvState]) -> None:
        for env in envs:
            shard = self._workers[env.link].shard
            if shard.workers[-1].link is not env.link:
                shard.workers[-1].link.adopt(env, shard.group_of(env.index))
                self.calls.replay(env)

    def _move_parked(self) -> None:
        envs, self.scheduler.parked = self.scheduler.parked, []
        self._move([env for env in envs if env.state == State.IN_FLIGHT])
        self._reset_in_flight(envs)

    def _reset_in_flight(self, envs: list[EnvState]) -> None:
        in_flight = [env for env in envs if env.state == State.IN_FLIGHT]
        self.scheduler.start_lives(in_flight, [(None, None)] * len(in_flight))

    def _handle(self, worker: WorkerHandle) -> None:
        most = self.settings.max_restarts
        if most is None or worker.permanent:
            self._give_up(worker, "")
        if self.restarts >= most:
            self._give_up(worker, f"Giving up after max_restarts={most}: ")
        self.restarts += 1
        worker.shard.restarts += 1
        worker.replace = worker.restarted = True
        worker.leave(hastily=True)
        message = f"restart {self.restarts} of at most {most}: {worker.errors[0]}"
        self._warnings.append(RestartWarning(f"{message}\n{_dropped_calls(worker)}".strip()))

    def _give_up(self, failed: WorkerHandle, preface: str) -> NoReturn:
        deadline = time.monotonic() + (0 if self.settings.inline else _SETTLE_SECONDS)
        while time.monotonic() < deadline and any(w.busy for w in self._workers.values()):
            self._listen(0.01)
        self._listen()
        # A worker that has no envs in the pool yet fails only the call that adds it.
        fatal = bool(failed.shard.envs)
        workers = [w for w in self._workers.values() if bool(w.shard.envs) == fatal]
        error = combined([e for w in workers if w.has_unhandled_failure for e in w.errors], preface)
        if fatal:
            self.scheduler.refusal = error
        raise error

    def _retire(self, worker: WorkerHandle) -> None:
        envs, shard = worker.envs, worker.shard
        if worker.replace and worker is shard.workers[-1]:
            self._relaunch(shard)
        if worker.replace:
            self._move(envs)
        self.scheduler.retire(worker.link, not worker.permanent and self.scheduler.refusal is None)
        if worker.replace:
            self.scheduler.parked = [env for env in self.scheduler.parked if env not in envs]
            # A waiting env starts anew when its action comes, which the caller still may send.
            self._reset_in_flight(envs)
        self.calls.lose(worker)
        shard.drop(worker)
        del self._workers[worker.link]
        if shard in self.shards:
            self._warn_of_recycling(worker)
        if loss := worker.loss_at_end():
            self._warnings.append(StallWarning(loss))


def _dropped_calls(worker: WorkerHandle) -> str:
    """Each is named only once."""
    names, worker.unkept = ", ".join(worker.unkept), {}
    return names and f"The new envs lack what these calls changed: {names}. Pass keep=True to them."
