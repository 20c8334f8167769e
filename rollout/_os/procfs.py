"""What /proc tells about processes."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    resident_bytes: int


def usage_of(pid: int) -> Usage:
    if not (fields := _stat(pid)):
        return Usage(0, 0)
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"))


def anonymous_bytes(pid: int) -> int:
    """The resident memory that no file backs, all of which a forked child starts with."""
    pages = read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def children_of(parent: int) -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if _stat(pid)[1:2] == [str(parent)]]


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
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def queued_seconds(pid: int) -> float:
    """For how long its main thread was ready to run, but had no CPU."""
    return sum(map(int, read(f"/proc/{pid}/schedstat").split()[1:2])) / 1e9


def busy_seconds(cpus: list[int]) -> float:
    """The time that these CPUs have spent on any process."""
    names, lines = {f"cpu{cpu}" for cpu in cpus}, map(str.split, read("/proc/stat").splitlines())
    ticks = sum(sum(map(int, fields[1:4])) for fields in lines if fields[0] in names)
    return ticks / os.sysconf("SC_CLK_TCK")


def current_cpu() -> int:
    """That of the calling thread, or 0 if it is hidden."""
    return sum(map(int, _stat("thread-self")[36:37]))


def start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None only if it has surely ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else fields[18].decode()


def pid_scope() -> tuple[str, str, int]:
    """Equal for processes that see each other in /proc: the boot, the namespace and the user."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.readlink("/proc/self/ns/pid"), os.getuid()


def descriptors() -> dict[int, str]:
    """This process's open descriptors, each with the name of its file."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # that of the listing itself
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def holds_flock(descriptor: int) -> bool:
    return "FLOCK" in read(f"/proc/self/fdinfo/{descriptor}")


def open_again(descriptor: int, flags: int) -> int:
    """The same file, even a deleted one, with a position and locks of its own."""
    return os.open(f"/proc/self/fd/{descriptor}", flags)


def mapped_files() -> str:
    return read("/proc/self/maps")


def thread_names() -> list[str]:
    return [read(f"/proc/self/task/{task}/comm") for task in os.listdir("/proc/self/task")]


def _stat(pid: int | str) -> list[str]:
    """From the third field on; see proc(5)."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def read(path: str | Path) -> str:
    """Empty if its process has ended, it is hidden from us, or this kernel has no such file."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
