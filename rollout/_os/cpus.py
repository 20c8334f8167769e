"""How many CPUs this process can really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from rollout._os.procfs import read


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def usable_cpus(root: Path = Path("/")) -> int:
    """The lesser of the affinity mask and the cgroup quota, which Python's own counts ignore."""
    return max(1, math.ceil(min([len(allowed_cpus()), *_quotas(root)])))


def cgroup_folders(root: Path) -> Iterator[Path]:
    """Those of this process's cgroups and of their ancestors, whose limits hold for it too."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            # Controllers that share a folder have a link each, and may be listed in another order.
            for name in {controllers, *controllers.split(",")}:
                yield root / "sys/fs/cgroup" / name / ancestor


def _quotas(root: Path) -> Iterator[float]:
    for folder in cgroup_folders(root):
        version_1 = " ".join(read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        match (read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit() and int(quota) and int(period):
                yield int(quota) / int(period)
