"""The memory of blocks, which counts in a resident size only while its pages are mapped in."""

import ctypes
import os
import re
from pathlib import Path

import numpy as np

PAGE = os.sysconf("SC_PAGE_SIZE")


def blocks_in(pid):
    """The address ranges of the shared memory files that are large enough to be blocks."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    found = re.findall(r"(\w+)-(\w+) r..s 0+ .*memfd:rollout", maps)
    ranges = [(int(start, 16), int(stop, 16)) for start, stop in found]
    return [(start, stop) for start, stop in ranges if stop - start > 2**20]


def block_megabytes():
    pages = 0
    for start, stop in blocks_in(os.getpid()):
        exists = (ctypes.c_ubyte * ((stop - start) // PAGE))()
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), exists)
        pages += (np.array(exists) & 1).sum()
    return pages * PAGE / 2**20
