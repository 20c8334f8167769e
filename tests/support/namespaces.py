"""Runs a command with a network or a /dev/shm of its own."""

import os
import socket
import sys
from pathlib import Path

_UNSHARE = ["unshare"] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user"]
# SIOCSIFFLAGS with IFF_UP, as `ip link set lo up` does.
_RAISE_LOOPBACK = """\
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])"""


def isolated(command: list[str], home: Path) -> list[str]:
    """`command` where it can reach nothing but loopback. Ray's files go to `home`, a short path.

    Even with usage reports off, Ray probes a public address and the metadata services of clouds.
    """
    variables = [f"HOME={home}", f"RAY_TMPDIR={home}", "RAY_USAGE_STATS_ENABLED=0"]
    start = [sys.executable, "-c", _RAISE_LOOPBACK]
    return [*_UNSHARE, "--net", "env", "-u", "RAY_ADDRESS", *variables, *start, *command]


def is_isolated() -> bool:
    """Whether `isolated` started this process, and loopback is indeed its only interface."""
    reports_off = os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
    return reports_off and [name for _, name in socket.if_nameindex()] == ["lo"]


def with_own_dev_shm(command: list[str], options: str = "rw") -> list[str]:
    """`command` with an empty /dev/shm, mounted with these options."""
    mount = f'mount -t tmpfs -o {options} private /dev/shm && exec "$@"'
    return [*_UNSHARE, "--mount", "sh", "-c", mount, "sh", *command]
