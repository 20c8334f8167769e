import gc
import os
import shlex
import signal
import sys
import tempfile
import time

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings

from rollout._os.backend import PORTABLE
from tests.support.helpers import is_helper
from tests.support.namespaces import with_own_dev_shm

# A shell starts background jobs with SIGINT ignored, and many tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The idle threads of these libraries spin, OpenBLAS's for 0.1 s after every import and every fork.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The libraries that these tests use need NumPy 1, so they have an environment of their own.
collect_ignore = [] if np.__version__.startswith("1.") else ["numpy1"]

OUR_DESCRIPTORS = (
    "/memfd:rollout",
    "/dev/shm/",
    os.path.join(tempfile.gettempdir(), "rollout-"),
    "anon_inode:[event",
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """With a /dev/shm each, no test is blamed for what another has left there."""
    if sys.platform != "linux":
        return
    for spec in specs:
        spec.python = shlex.join(with_own_dev_shm([sys.executable]))


def pytest_configure(config):
    config.addinivalue_line("markers", "linux: needs the Linux back end")
    config.addinivalue_line("markers", "portable: needs the portable back end")


def pytest_collection_modifyitems(items):
    other = "linux" if PORTABLE else "portable"
    items[:] = [item for item in items if not item.get_closest_marker(other)]

    def place(item):
        # Once their threads run, "auto" spawns every worker, which may then import torch.
        if "polars" in item.fixturenames or item.path.parent.name == "jax":
            return 2
        return bool(item.get_closest_marker("late")) - bool(item.get_closest_marker("long"))

    items.sort(key=place)


def pytest_collection_finish():
    """Or every pool's fork, and every full collection of garbage, would walk all imports."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    modules = len(sys.modules)
    result = yield
    if len(sys.modules) > modules + 100:  # the test has imported a large library
        pytest_collection_finish()
    return result


def held():
    """Children, descriptors of the kinds that a pool opens, and segments' names in /dev/shm."""
    found = {f"child {child.pid}" for child in psutil.Process().children() if not is_helper(child)}
    if sys.platform != "linux":
        return found
    for entry in os.scandir("/proc/self/fd"):
        if (target := os.readlink(entry.path)).startswith(OUR_DESCRIPTORS):
            found.add(f"descriptor {entry.name} {target}")
    return found | {name for name in os.listdir("/dev/shm") if name.startswith("rollout-")}


@pytest.fixture(params=["fork", "spawn"])
def start_method(request, monkeypatch):
    """Makes "auto" choose each in turn, also in the scripts that a test runs through `script`."""
    hazard = {"fork": None, "spawn": "a test"}[request.param]
    monkeypatch.setattr("rollout._pool.launcher.hazard", lambda: hazard)
    monkeypatch.setenv(
        "TEST_PRELUDE", f"import rollout._pool.launcher as _; _.hazard = lambda: {hazard!r}"
    )
    return request.param


@pytest.fixture(autouse=True)
def nothing_leaks():
    before = held()
    yield
    deadline = time.monotonic() + 2
    while (leaked := held() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    assert not leaked
