"""The CPUs and memory that the kernel and the enclosing cgroups leave to this process."""

import os
from collections.abc import Iterator
from pathlib import Path

from rollout._os.linux.procfs import TICKS_PER_SECOND, read

_CGROUP_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")
_CACHES = "active_file", "inactive_file"


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cpu_limits(root: Path) -> Iterator[float]:
    """The affinity mask's, and each cgroup's quota, which Python's own counts ignore."""
    yield len(allowed_cpus())
    for folder in _cgroup_folders(root):
        version_1 = " ".join(read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        match (read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit() and int(quota) and int(period):
                yield int(quota) / int(period)


def busy_seconds() -> float:
    """The time that the allowed CPUs have spent on any process."""
    names = {f"cpu{cpu}" for cpu in allowed_cpus()}
    lines = map(str.split, read("/proc/stat").splitlines())
    ticks = sum(sum(map(int, fields[1:4])) for fields in lines if fields[0] in names)
    return ticks / TICKS_PER_SECOND


def memory_left(root: Path) -> Iterator[int]:
    """In bytes, what the system has left, and each cgroup."""
    yield 1024 * int((root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    for folder in _cgroup_folders(root):
        lines = map(str.split, read(folder / "memory.stat").splitlines())  # gVisor has none
        stats = {name: int(number) for name, number in lines}
        # Usage includes cached files, which the kernel drops when it needs the room. In version 1,
        # only the totals count those of the groups below, as usage does.
        cached = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in _CACHES)
        for limit, usage in _CGROUP_FILES:
            if (most := read(folder / limit).strip()).isdigit():
                # Version 1 also tells of limits further up, which a container cannot see.
                room = min(int(most), stats.get("hierarchical_memory_limit", int(most)))
                yield room - max(int(read(folder / usage) or 0) - cached, 0)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Those of this process's cgroups and of their ancestors, whose limits hold for it too."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            # Controllers that share a folder have a link each, and may be listed in another order.
            for name in {controllers, *controllers.split(",")}:
                yield root / "sys/fs/cgroup" / name / ancestor
