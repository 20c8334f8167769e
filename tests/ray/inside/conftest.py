import os

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.ray.inside.support import NODE, eventually, pool_workers
from tests.support.namespaces import is_isolated

if not is_isolated():
    raise pytest.UsageError("Ray would reach the network; run tests/ray/test_isolated.py")

os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or a busy machine starves the actors


@pytest.fixture(scope="session")
def nodes():
    """Two nodes, with room for one actor each."""
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    head = {**NODE, "include_dashboard": False, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        cluster.add_node(**NODE)
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture(scope="module")
def cluster(nodes):
    ray.init(nodes.address)
    yield nodes
    ray.shutdown()


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Ray's own children and descriptors come and go, so look only for a pool's."""
    before = pool_workers()
    yield
    eventually(lambda: pool_workers() <= before)
