"""The life of a worker process, from its signals to its exit."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from rollout._inheritance import log_relay
from rollout._inheritance.pickle_file import unpack
from rollout._os import exit_now, forking, open_files, signals
from rollout._os.files import close_on_exec, map_and_close
from rollout._os.system import flush_c_streams
from rollout._protocol.messages import Functions, Start
from rollout._protocol.record import read_message
from rollout._shm import Channel, Doorbell
from rollout._worker.resuming import seed_worker
from rollout._worker.slots import Phase
from rollout._worker.worker import HASTY_SECONDS, Worker


def forked(inherited: tuple[Functions, list[Any]], *descriptors: int) -> None:
    """In a copy of the caller."""

    def inherit(start: Start) -> Functions:
        functions, unseeded = inherited
        forking.enter_worker()
        for bits in unseeded:  # or every worker would draw the same numbers
            bits.state = type(bits)([bits.random_raw(), start.plan.seed]).state
        return functions

    _main(inherit, *descriptors)


def spawned(descriptor: int, *descriptors: int) -> None:
    """In a clean interpreter, which gets the script's part from a `PickleFile`."""

    def load(start: Start) -> Functions:
        assert start.script is not None and start.functions is not None
        pickles = map_and_close(descriptor)
        unpack(pickles, start.script).apply()
        return unpack(pickles, start.functions)

    _main(load, *descriptors)


def _main(load: Callable[[Start], Functions], *descriptors: int) -> None:
    close_on_exec(*descriptors)
    doorbell, bell, *own, notes = descriptors
    channel = Channel(*own)
    worker = Worker(channel, Doorbell(doorbell, bell))
    start: Start = read_message(channel.commands)  # it was there before we were
    signals.write_stacks_to(notes)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_breakpoint
    signals.ignore_the_trainers()
    signals.on_leave(partial(_leave_now, worker))
    signals.unblock_all()
    channel.note(0, Phase.BUILD)
    try:
        log_relay.install(start.logging, worker.reply)
        seed_worker(start.plan.seed)  # for what imports draw
        functions = load(start)
    except BaseException as error:
        worker.report(0, error)
    else:
        if worker.build(start.plan, functions):
            worker.serve(forever=True)
    _finish(worker, start.plan.close_timeout / 2)


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("breakpoint() has no terminal in a worker; pass num_workers=0 to debug")


def _leave_now(worker: Worker) -> NoReturn:
    try:
        _finish(worker, HASTY_SECONDS)
    finally:
        exit_now(0)  # never back into the env's call


def _finish(worker: Worker, patience: float) -> None:
    """Close the envs, and do what Python does at exit, which a copy of the caller never reaches."""
    signals.on_leave(signals.do_nothing)
    worker.close_envs(patience)
    _flush(open_files.opened_here())  # now, in case we are killed in what follows
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    files = open_files.opened_here()  # held, or the collector could close them inside out
    worker.drop_envs()
    gc.collect()
    open_files.close(files)
    _flush([])


def _flush(files: list[Any]) -> None:
    open_files.flush(files)
    open_files.flush_inherited()
    flush_c_streams()
