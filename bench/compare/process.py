"""A contender's processes, seen from outside: started once, and frozen while others are timed."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from bench.compare import environments
from bench.compare.spec import Contender, Workload
from bench.compare.timer import Sample

ROOT = Path(__file__).resolve().parents[2]
THREAD_POOLS = ["OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR"]
ENVIRONMENT = {
    **os.environ,
    **{f"{pool}_NUM_THREADS": "1" for pool in THREAD_POOLS},
    "OPENCV_FOR_THREADS_NUM": "1",
    "PYTHONPATH": str(ROOT),
    "PYTHONDONTWRITEBYTECODE": "",  # Or each start would compile all that it imports.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}

START_SECONDS = 300.0  # The contenders of a race all start at once.
PATIENCE_SECONDS = 60.0
CLOSE_SECONDS = 2.0
QUIET_CORES = 0.3  # More than this in use by other programs is reported.


class ContenderFailed(Exception):
    """It raised, died or hung. The message ends with the cause."""


class ContenderProcess:
    def __init__(self, workload: Workload, contender: Contender) -> None:
        # Several peers leave files in the current folder, or in the temporary one.
        self._folder = tempfile.TemporaryDirectory(prefix="rollout-bench-")
        self._log = Path(self._folder.name, "log")
        self._connection, theirs = Pipe()
        python = environments.python(contender.environment)
        with theirs, self._log.open("w") as log:
            # With a group of its own, the kernel ends it even if we are killed while it is frozen.
            self._popen = subprocess.Popen(
                [*python, "-m", "bench.compare.timer", str(theirs.fileno())],
                cwd=self._folder.name,
                env=ENVIRONMENT | {"TMPDIR": self._folder.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._family = [psutil.Process(self._popen.pid)]
        self._start_by = time.monotonic() + START_SECONDS
        self._connection.send((workload, contender))

    def has_news(self) -> bool:
        """Whether `wait_until_ready` would end at once."""
        return self._connection.poll() or not self._alive() or time.monotonic() > self._start_by

    def wait_until_ready(self) -> None:
        try:
            self._reply(self._start_by)
        finally:
            self._family += self._family[0].children(recursive=True) if self._alive() else []
            self._signal(signal.SIGSTOP)

    def measure(self, seconds: float) -> Sample:
        start, busy = time.monotonic(), self._cpu_seconds_elsewhere()
        self._signal(signal.SIGCONT)
        try:
            with suppress(OSError):  # If it is gone, `_reply` says why.
                self._connection.send(seconds)
            timed = Sample(*self._reply(start + seconds + PATIENCE_SECONDS))
        finally:
            self._signal(signal.SIGSTOP)
        cores = (self._cpu_seconds_elsewhere() - busy) / (time.monotonic() - start)
        return timed._replace(disturbed=cores > QUIET_CORES)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        with suppress(OSError, subprocess.TimeoutExpired):
            self._connection.send(None)
            self._popen.wait(CLOSE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._signal(signal.SIGKILL)
        self._popen.wait()
        self._connection.close()
        self._folder.cleanup()

    def _alive(self) -> bool:
        return self._popen.poll() is None

    def _cpu_seconds_elsewhere(self) -> float:
        machine = psutil.cpu_times()
        seconds = machine.user + machine.nice + machine.system + machine.steal
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                own = process.cpu_times()
                seconds -= own.user + own.system + own.children_user + own.children_system
        return seconds

    def _reply(self, deadline: float) -> Any:
        # Forked workers keep the connection open, so a crash does not always give an EOF.
        while not self._connection.poll(0.5):
            if not self._alive():
                raise self._failure(f"exited with code {self._popen.returncode}")
            if time.monotonic() > deadline:
                raise self._failure("no answer in time")
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._failure(f"exited with code {self._popen.wait()}") from None
        if isinstance(reply, str):
            raise self._failure(reply)
        return reply

    def _failure(self, cause: str) -> ContenderFailed:
        return ContenderFailed(f"{self._log.read_text(errors='replace')[-2000:]}\n{cause}".strip())

    def _signal(self, number: signal.Signals) -> None:
        """Reach each process by its id, since a worker may have left the group."""
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
