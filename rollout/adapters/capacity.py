"""How many more workers this machine has room for."""

from collections.abc import Iterator
from pathlib import Path

from rollout.cpus import cgroup_folders, usable_cpus
from rollout.pool import Pool

_HEADROOM = 2  # envs grow after their first reset, and the learner needs memory too
_CGROUP_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")


def affordable_workers(pool: Pool) -> int:
    """How many more like its first worker fit the CPUs and the free memory."""
    each = _HEADROOM * pool.stats()["workers"][0]["memory_bytes"]
    return max(0, min(usable_cpus() - pool.num_workers, free_memory() // each))


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, the lesser of what the system and each enclosing cgroup have left."""
    kilobytes = (root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return min([1024 * int(kilobytes), *_cgroup_leftovers(root)])


def _cgroup_leftovers(root: Path) -> Iterator[int]:
    for folder in cgroup_folders(root):
        for limit, usage in _CGROUP_FILES:
            if (folder / limit).exists() and (most := (folder / limit).read_text()) != "max\n":
                # Usage includes cached files, which the kernel drops when it needs the room.
                yield int(most) - int((folder / usage).read_text()) + _cached(folder)


def _cached(folder: Path) -> int:
    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return int(stats["active_file"]) + int(stats["inactive_file"])
