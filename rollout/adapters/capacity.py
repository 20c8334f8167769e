"""How many more workers this machine has room for."""

from collections.abc import Iterator
from pathlib import Path

from rollout._os.cpus import cgroup_folders, read, usable_cpus
from rollout._pool.pool import Pool

_HEADROOM = 2  # envs grow after their first reset, and the learner needs memory too
_CGROUP_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")
_CACHES = "active_file", "inactive_file"


def affordable_workers(pool: Pool) -> int:
    """How many more like its first worker fit the CPUs and the free memory."""
    each = _HEADROOM * pool.stats()["workers"][0]["memory_bytes"]
    return max(0, min(usable_cpus() - pool.num_workers, free_memory() // max(each, 1)))


def free_memory(root: Path = Path("/")) -> int:
    """In bytes, the lesser of what the system and each enclosing cgroup have left."""
    kilobytes = (root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
    return min([1024 * int(kilobytes), *_cgroup_leftovers(root)])


def _cgroup_leftovers(root: Path) -> Iterator[int]:
    for folder in cgroup_folders(root):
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
