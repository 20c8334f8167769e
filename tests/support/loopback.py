"""Runs a command where Ray can reach nothing but loopback.

Even with usage reports off, Ray probes a public address and the metadata services of clouds.
"""

import os
import socket
import sys
from pathlib import Path

# SIOCSIFFLAGS with IFF_UP, as `ip link set lo up` does.
_RAISE_LOOPBACK = """\
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])"""


def isolated(command: list[str], home: Path) -> list[str]:
    """`command` in a network namespace of its own. Ray's files go to `home`, a short path."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    variables = [f"HOME={home}", f"RAY_TMPDIR={home}", "RAY_USAGE_STATS_ENABLED=0"]
    start = [sys.executable, "-c", _RAISE_LOOPBACK]
    return ["unshare", *user, "--net", "env", "-u", "RAY_ADDRESS", *variables, *start, *command]


def is_isolated() -> bool:
    """Whether `isolated` started this process, and loopback is indeed its only interface."""
    reports_off = os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
    return reports_off and [name for _, name in socket.if_nameindex()] == ["lo"]
