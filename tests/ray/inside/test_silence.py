"""In a file of its own, since the cluster may not get over it."""

import threading

import psutil
import pytest
import ray

import rollout
import rollout.ray
from rollout.ray import supervisor
from tests.ray.inside.support import by_step, eventually
from tests.support.envs import Noisy


def test_close_returns_though_the_head_has_stopped_answering(nodes, monkeypatch):
    monkeypatch.setattr(supervisor, "_CLOSE_SECONDS", 0.5)
    monkeypatch.setattr(supervisor, "_LEAVE_SECONDS", 0.5)
    head = psutil.Process(nodes.head_node.all_processes["gcs_server"][0].process.pid)
    before = set(threading.enumerate())
    collector = rollout.ray.Collector(Noisy, by_step, actors=1, address=nodes.address)
    (ending,) = (each for each in set(threading.enumerate()) - before if each.name == "rollout")
    head.suspend()
    try:
        with pytest.warns(rollout.StallWarning, match="Ray does not answer"):
            collector.close()
    finally:
        head.resume()
    eventually(lambda: not ending.is_alive())
    assert not ray.is_initialized()
