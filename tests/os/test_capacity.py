import os

import pytest

from rollout._os.cpus import usable_cpus
from rollout._os.memory import free_memory

pytestmark = pytest.mark.linux

LIMITED = {"memory/job/memory.limit_in_bytes": 5000, "memory/job/memory.usage_in_bytes": 3000}
STAT = "memory/job/memory.stat"


def machine(root, membership, files):
    texts = {f"sys/fs/cgroup/{name}": str(text) for name, text in files.items()}
    texts |= {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 8 kB\n"}
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (LIMITED, 2000),  # gVisor
        ({"memory/memory.limit_in_bytes": 2**63 - 1}, 8192),
        (LIMITED | {STAT: "active_file 1\ntotal_active_file 700\ntotal_inactive_file 50\n"}, 2750),
        (LIMITED | {STAT: "hierarchical_memory_limit 4000\n"}, 1000),
        ({"memory.max": "max"}, 8192),
        ({"memory.max": 900, "memory.current": 100}, 800),
    ],
)
def test_free_memory_under_each_kind_of_cgroup(tmp_path, files, free):
    assert free_memory(machine(tmp_path, "4:memory:/job/step\n0::/\n", files)) == free


@pytest.mark.parametrize(("quota", "cpus"), [(300_000, 3), (-1, 64), (0, 64)])
def test_a_quota_of_controllers_that_share_a_folder(tmp_path, monkeypatch, quota, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 100_000}
    assert usable_cpus(machine(tmp_path, "3:cpuacct,cpu:/docker/a\n", files)) == cpus
