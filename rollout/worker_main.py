"""The life of a worker process, from its signals to its exit."""

import faulthandler
import os
import signal
import sys
from typing import Any

from rollout import codecs, registry
from rollout._record import read_message
from rollout._shm import Channel, Doorbell
from rollout._slots import Phase
from rollout._system import die_with
from rollout.children import STACK_SIGNAL
from rollout.messages import Start
from rollout.worker import Worker


def main(parent: int, segment: int, annex: int, board: int, bell: int, notes: int) -> None:
    for descriptor in (segment, annex, board, bell, notes):
        os.set_inheritable(descriptor, False)
    channel = Channel(segment, annex)
    worker = Worker(channel, Doorbell(board, bell))
    die_with(parent)
    _take_signals(worker, parent, notes)
    while not channel.wait(0, 10**9):
        pass
    channel.note(0, Phase.BUILD)
    try:
        start: Start = read_message(channel.commands)
        registry.install(start.registry)
        codecs.registered.update(start.codecs.unpack())
    except Exception as error:
        worker.report(0, error)
    else:
        if worker.build(start.plan):
            worker.serve(forever=True)
    _finish(worker, parent)


def _take_signals(worker: Worker, parent: int, notes: int) -> None:
    own = os.getpid()

    def terminate(*_: Any) -> None:
        if os.getpid() == own:  # else this is a child that an env has forked
            _finish(worker, parent)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)
    faulthandler.enable(notes)
    faulthandler.register(STACK_SIGNAL, notes)
    # Ignoring drops a Ctrl-C that came before we left the parent's group. But children would
    # inherit that, so end with a handler.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _finish(worker: Worker, parent: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # already doing what it asks for
    worker.close_envs()
    sys.stdout.flush()
    if os.getppid() != parent:  # nobody else is left to end our simulators
        os.killpg(0, signal.SIGKILL)
