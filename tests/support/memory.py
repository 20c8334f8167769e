"""Measures of memory that a plain resident size gets wrong."""

import ctypes
import os
import re
from pathlib import Path

import numpy as np
import psutil

PAGE = os.sysconf("SC_PAGE_SIZE")


def memory_in_use():
    """This process's, without the freed heap: malloc keeps up to 64 MB of it, as it happens."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_full_info()


def blocks_in(pid):
    """The address ranges of the shared memory files that are large enough to be blocks."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"(\w+)-(\w+) r..s 0+ .*memfd:rollout", maps)
    ranges = [(int(start, 16), int(stop, 16)) for start, stop in found]
    return [(start, stop) for start, stop in ranges if stop - start > 2**20]


def block_megabytes():
    """Blocks count in a resident size only while their pages are mapped in."""
    pages = 0
    for start, stop in blocks_in(os.getpid()):
        exists = (ctypes.c_ubyte * ((stop - start) // PAGE))()
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), exists)
        pages += (np.array(exists) & 1).sum()
    return pages * PAGE / 2**20
