"""The machine's CPUs and memory, all of which a process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def allowed_cpus() -> list[int]:
    return list(range(os.cpu_count() or 1))


def cpu_limits(root: Path) -> Iterator[float]:
    yield len(allowed_cpus())


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def memory_left(root: Path) -> Iterator[int]:
    yield psutil.virtual_memory().available
