"""Runs a command where Ray can reach nothing but loopback.

Even with usage reports off, Ray probes a public address and the metadata services of clouds.
"""

import os
import socket
from pathlib import Path

_RAISE_LOOPBACK = 'ip link set lo up && exec "$@"'


def isolated(command: list[str], home: Path) -> list[str]:
    """`command` in a network namespace of its own. Ray's files go to `home`, a short path."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    variables = [
        f"HOME={home}",
        f"RAY_TMPDIR={home}",
        "RAY_USAGE_STATS_ENABLED=0",
        f"PATH={os.environ['PATH']}:/usr/sbin:/sbin",
    ]
    shell = ["sh", "-c", _RAISE_LOOPBACK, "sh"]
    return ["unshare", *user, "--net", "env", "-u", "RAY_ADDRESS", *variables, *shell, *command]


def is_isolated() -> bool:
    """Whether `isolated` started this process, and loopback is indeed its only interface."""
    reports_off = os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
    return reports_off and [name for _, name in socket.if_nameindex()] == ["lo"]
