"""The life of a template process, which forks a worker for each request."""

import contextlib
import gc
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from rollout import worker_main
from rollout.template import PID_BYTES

_DESCRIPTORS = 5  # those of `worker_main.main`


def main(parent: int, descriptor: int) -> None:
    gc.freeze()  # or each worker's collector would write to the pages that they share
    with socket.socket(fileno=descriptor) as caller:
        descriptors = _fork_on_request(parent, caller)
    while os.getpgrp() != os.getpid():  # until the caller has adopted us
        os.kill(parent, 0)  # raises if it never will
        time.sleep(0.001)
    worker_main.main(parent, *descriptors)


def _fork_on_request(parent: int, caller: socket.socket) -> list[int]:
    """Returns only in a worker."""
    caller.settimeout(0.25)
    try:
        caller.send(b"!")
        while descriptors := _next_request(parent, caller):
            if not (middle := os.fork()):
                if not (worker := os.fork()):
                    return descriptors
                caller.send(worker.to_bytes(PID_BYTES, sys.byteorder))
                os._exit(0)  # which leaves the worker to the caller
            with contextlib.suppress(ChildProcessError):  # with SIGCHLD ignored, it still waits
                os.waitpid(middle, 0)
            caller.send(b"!")
            for descriptor in descriptors:
                os.close(descriptor)
    except OSError as error:
        if not isinstance(error, ConnectionError):
            print(f"rollout: cannot fork a worker: {error}", file=sys.stderr)
    _end_group()


def _next_request(parent: int, caller: socket.socket) -> list[int]:
    while os.getppid() == parent:  # a fork of the caller may keep the socket open
        with contextlib.suppress(TimeoutError):
            return socket.recv_fds(caller, 1, _DESCRIPTORS)[1]
    return []


def _end_group() -> NoReturn:
    """End this process, and any worker that has not been adopted."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
