"""How much more memory this process can really use."""

from collections.abc import Iterator
from pathlib import Path

from rollout._os.cpus import cgroup_folders
from rollout._os.procfs import read

_CGROUP_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")
_CACHES = "active_file", "inactive_file"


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
