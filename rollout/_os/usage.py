"""What a process has used."""

from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float
    resident_bytes: int
