"""The life of a local actor's process. The policy runs on its main thread."""

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from rollout._inheritance import log_relay
from rollout._inheritance.pickle_file import Place, unpack
from rollout._os import forking, mailbox, open_files, signals
from rollout._os.files import close_on_exec, map_and_close
from rollout._os.mailbox import Mailbox
from rollout._os.system import flush_c_streams
from rollout._pool.pool import Pool
from rollout.actors.actor import Actor
from rollout.actors.call_thread import CallThread, Halted
from rollout.actors.local import parcels
from rollout.actors.local.cpus import Share
from rollout.actors.local.parcels import NOTICE, Failure, Parcel
from rollout.actors.spec import ActorSpec, Launch
from rollout.errors import RestartWarning, StallWarning

_RESEND_SECONDS = 0.1  # for what did not fit into the mailbox


class Setup(NamedTuple):
    """What every start of an actor gets. Its process has the spec already."""

    share: Share
    logging: log_relay.LoggingState
    places: tuple[Place, Place] | None  # of the script's state and the spec, unless it is a fork


def forked(inherited: tuple[ActorSpec, list[Any]], *descriptors: int) -> None:
    """In a copy of the learner."""
    forking.enter_worker()

    def inherit(setup: Setup, launch: Launch) -> ActorSpec:
        spec, unseeded = inherited
        own = int(launch.own_seed.generate_state(1, np.uint64)[0])
        for bits in unseeded:  # or envs inside the actors would all draw the same numbers
            bits.state = type(bits)([bits.random_raw(), own]).state
        return spec

    _main(inherit, *descriptors)


def spawned(descriptor: int, *descriptors: int) -> None:
    """In a clean interpreter, which gets the script's part from a `PickleFile`."""
    pickles = map_and_close(descriptor)

    def load(setup: Setup, launch: Launch) -> ActorSpec:
        assert setup.places is not None
        (script := unpack(pickles, setup.places[0])).apply()
        spec = unpack(pickles, setup.places[1])
        set_up = partial(_set_up_worker, os.getpid(), script, spec.make_pool.keywords.get("setup"))
        return spec._replace(make_pool=partial(spec.make_pool, setup=set_up))

    _main(load, *descriptors)


def _set_up_worker(actor: int, script: Any, setup: Callable[[], object] | None) -> None:
    """A spawned worker gets from its actor only the values of modules that the actor imported."""
    if os.getpid() != actor:
        script.apply()
    if setup is not None:
        setup()


def _main(load: Callable[[Setup, Launch], ActorSpec], connection: int, notes: int) -> None:
    close_on_exec(notes)
    signals.write_stacks_to(notes)
    # Or JAX would claim most of a GPU on which the learner has done so already.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    thread, learner = CallThread(), Mailbox(connection)
    actor = _LocalActor(thread, load, partial(parcels.send, learner, NOTICE))
    _Server(actor, learner, thread.stop)  # its threads keep all signals blocked

    def leave() -> None:
        learner.stop_receiving()
        if actor.building:
            raise Halted

    signals.ignore_the_trainers()
    signals.on_leave(leave)
    signals.unblock_all()
    thread.serve()
    atexit._run_exitfuncs()  # which a copy of the learner never reaches
    open_files.close(open_files.opened_here())
    open_files.flush_inherited()
    flush_c_streams()


class _LocalActor(Actor):
    def __init__(
        self,
        thread: CallThread,
        load: Callable[[Setup, Launch], ActorSpec],
        notify: Callable[[Any], None],
    ) -> None:
        super().__init__(thread)
        self.building = False
        self._load, self._notify = load, notify
        self._spec: ActorSpec | None = None

    def _fetch(self, reference: Parcel) -> Any:
        return reference.unpack()

    def _build(self, setup: Setup, launch: Launch) -> tuple[ActorSpec, Pool]:
        try:
            self.building = True
            if self._spec is None:
                log_relay.install(setup.logging, self._notify)
                self._spec = self._load(setup, launch)
                _relay_warnings(self._notify)
            pool = self._spec.make_pool(seed=launch.seed, first_env_id=launch.first_env_id)
        finally:
            self.building = False
        setup.share.apply(pool)
        return self._spec, pool


def _relay_warnings(notify: Callable[[Warning], None]) -> None:
    """Those of the pool are for the learner, and its filters, to deal with."""
    ours, show, actor = (RestartWarning, StallWarning), warnings.showwarning, os.getpid()

    def relay(message: Any, *where: Any, **more: Any) -> None:
        if isinstance(message, ours) and os.getpid() == actor:
            notify(message)
        else:
            show(message, *where, **more)

    warnings.showwarning = relay
    for category in ours:
        warnings.simplefilter("always", category)


class _Server:
    """Takes the learner's calls, and runs each on the thread of its group."""

    def __init__(self, actor: Actor, learner: Mailbox, stop: Callable[[], None]) -> None:
        self._actor, self._learner, self._stop = actor, learner, stop
        self._queues: dict[str, SimpleQueue[Any]] = {"main": SimpleQueue(), "access": SimpleQueue()}
        for queue in self._queues.values():
            threading.Thread(target=self._work, args=[queue], name="rollout", daemon=True).start()
        threading.Thread(target=self._listen, name="rollout", daemon=True).start()

    def _listen(self) -> None:
        try:
            while not self._learner.ended:
                mailbox.wait([self._learner], _RESEND_SECONDS)
                while received := parcels.receive(self._learner):
                    self._dispatch(received[0], *received[1].unpack())
        finally:
            self._actor.halt(sys.maxsize)
            self._queues["main"].put(self._finish)

    def _dispatch(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        answer = partial(self._answer, number, method, arguments)
        if (group := Actor.GROUPS.get(method, "main")) == "control":
            answer()
        else:
            self._queues[group].put(answer)

    def _work(self, queue: "SimpleQueue[Callable[[], None]]") -> None:
        while True:
            queue.get()()

    def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            try:
                parcels.send(self._learner, number, getattr(self._actor, method)(*arguments))
            except BaseException as error:
                parcels.send(self._learner, number, Failure.of(error))
        except BaseException:
            self._learner.stop_receiving()  # the learner must not wait for this answer

    def _finish(self) -> None:
        with suppress(Exception):  # nobody is left to tell
            self._actor.close()
        self._stop()
