"""Reads the kernel's files."""

import os
from pathlib import Path

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def stat(pid: int | str) -> list[str]:
    """From the third field on; see proc(5)."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def read(path: str | Path) -> str:
    """Empty if its process has ended, it is hidden from us, or this kernel has no such file."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
