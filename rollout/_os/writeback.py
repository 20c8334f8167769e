"""Lets the disk work while the process does."""

import os


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Send these bytes to the disk now, without waiting. Otherwise it idles until the next sync."""
    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
