"""What /proc tells about processes, and the signals that are free for our use."""

import contextlib
import os
import re
import signal
from pathlib import Path

from rollout._os.linux.files import descriptors
from rollout._os.linux.procfs import TICKS_PER_SECOND, read, stat
from rollout._os.system import make_read_only
from rollout._os.usage import Usage

SPARE_SIGNALS = signal.SIGRTMAX - 1, signal.SIGRTMAX - 2

_DEVICES = re.compile(r"/dev/(nvidia|kfd|dri/|dxg|accel)")
# OpenGL and Vulkan load a driver only for a context. The others are runtimes with threads.
_LIBRARIES = re.compile(
    r"/(\w+_dri\.so|libgallium|libGLX_|libEGL_|libOSMesa|libvulkan_|libjvm|libjulia|libcoreclr)"
)
_SHARED = re.compile(r"^(\w+)-(\w+) rw-s .* /(?:memfd:rollout|dev/shm/rollout-)", re.MULTILINE)
_THREADS = re.compile(
    r"grpc|event_engine|default-exec|polars-\d|async-exec|rayon|tokio|tf_|llvmpipe"
)


def usage_of(pid: int) -> Usage:
    if not (fields := stat(pid)):
        return Usage(0, 0)
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return Usage(ticks / TICKS_PER_SECOND, pages * os.sysconf("SC_PAGE_SIZE"))


def inherited_bytes(pid: int) -> int:
    """The resident memory that no file backs, all of which a forked child starts with."""
    pages = read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def protect_inherited_memory() -> None:
    """In a fork: a stray write to the rings, batches or rollouts of the caller is now a crash."""
    for start, stop in _SHARED.findall(read("/proc/self/maps")):
        make_read_only(int(start, 16), int(stop, 16))


def is_stopped(pid: int) -> bool:
    return stat(pid)[:1] == ["T"]


def family_of(pid: int) -> list[int]:
    """The process and all its descendants."""
    family = [pid]
    for member in family:
        with contextlib.suppress(OSError):  # it has ended
            for task in os.listdir(f"/proc/{member}/task"):
                family += map(int, read(f"/proc/{member}/task/{task}/children").split())
    return family


def spent_seconds(pid: int) -> float:
    """Its CPU time, with that of the children that it has reaped."""
    return sum(map(int, stat(pid)[11:15])) / TICKS_PER_SECOND


def queued_seconds(pid: int) -> float:
    """For how long its main thread was ready to run, but had no CPU."""
    return sum(map(int, read(f"/proc/{pid}/schedstat").split()[1:2])) / 1e9


def current_cpu() -> int:
    """That of the calling thread, or 0 if it is hidden."""
    return sum(map(int, stat("thread-self")[36:37]))


def start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None only if it has surely ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else fields[18].decode()


def pid_scope() -> tuple[object, ...]:
    """Equal for processes that see each other in /proc: the boot, the namespace and the user."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.readlink("/proc/self/ns/pid"), os.getuid()


def fork_hazard() -> str | None:
    """The name of a device, thread or library of this process that does not survive a fork."""
    threads = (read(f"/proc/self/task/{task}/comm") for task in os.listdir("/proc/self/task"))
    found = (
        *map(_DEVICES.match, descriptors().values()),
        *map(_THREADS.match, threads),
        _LIBRARIES.search(read("/proc/self/maps")),
    )
    return next((match[0] for match in found if match), None)
