"""What psutil tells about processes, and the signals that are free for our use."""

import contextlib
import os
import signal
import socket
import sys

import psutil

from rollout._os.usage import Usage

# Both are fatal by default: macOS drops a signal that is ignored by default, even a blocked one.
# A profiler may raise the first, which only has a stack written down.
SPARE_SIGNALS = signal.SIGVTALRM, signal.Signals["SIGPWR" if sys.platform == "linux" else "SIGEMT"]


def usage_of(pid: int) -> Usage:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return Usage(sum(process.cpu_times()[:2]), process.memory_info().rss)
    return Usage(0, 0)


def inherited_bytes(pid: int) -> int:
    return usage_of(pid).resident_bytes


def protect_inherited_memory() -> None:
    """No batch or rollout lies in shared memory."""


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def family_of(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def spent_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:4])
    return 0


def queued_seconds(pid: int) -> float:
    """No portable call tells."""
    return 0


def current_cpu() -> int:
    """No portable call tells, or moves a thread."""
    return 0


def start_time(pid: int) -> str | None:
    """The same for all. psutil's moves with the clock, so a live process could pass for ended."""
    try:
        return None if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE else "0"
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return "0"


def pid_scope() -> tuple[object, ...]:
    return socket.gethostname(), psutil.boot_time(), os.getuid()


def fork_hazard() -> str | None:
    """The frameworks of macOS do not survive a fork, and nothing shows that they are in use."""
    return "this system"
