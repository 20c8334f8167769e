"""The virtualenvs of peers whose pins clash with the benchmark's. `bench/run` sets them up."""

import sys
from importlib.metadata import distributions
from pathlib import Path

# Of each environment, the packages whose versions go with the results. None is the benchmark's.
PACKAGES = {
    None: "numpy torch onnxruntime gymnasium pettingzoo stable-baselines3 torchrl pufferlib envpool"
    " rlgym-learn entity-gym",
    "sample-factory": "sample-factory",
    "games": "tianshou ray",
}
# These peers get no network, and a /dev/shm of their own, since they leave files in it when killed.
_CONFINED = [
    *("unshare", "--user", "--map-root-user", "--net", "--mount"),
    *("sh", "-c", 'mount -t tmpfs private /dev/shm && exec "$@"', "sh"),
]


def python(environment: str | None) -> list[str]:
    """The command that starts its interpreter."""
    if environment is None:
        return [sys.executable]
    return [*_CONFINED, str(Path(sys.prefix, environment, "bin", "python"))]


def versions(environment: str | None) -> dict[str, str]:
    folders = list(map(str, Path(sys.prefix, environment or "").glob("lib/*/site-packages")))
    return {
        name: found.version
        for name in PACKAGES[environment].split()
        for found in distributions(name=name, path=folders)
    }
