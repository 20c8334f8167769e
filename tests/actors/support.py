import os
import signal

import numpy as np

import rollout
from tests.support.helpers import policy


class Weighted:
    """Acts as `helpers.policy`, and tells which weights, process and noise it had."""

    def __init__(self):
        self.weights = {"first": np.zeros(1), "second": np.zeros(1)}
        self.rng = np.random.default_rng(0)

    def set_weights(self, weights):
        self.weights = weights

    def __call__(self, batch):
        rows = len(batch)
        extras = {
            "lowest": np.full(rows, min(each.min() for each in self.weights.values())),
            "highest": np.full(rows, max(each.max() for each in self.weights.values())),
            "pid": np.full(rows, os.getpid()),
            "own": self.rng.random(rows),
            "global": np.random.random(rows),
        }
        return rollout.Act(policy(batch), extras)


def weights_of(version, size=1000):
    return {"first": np.full(size, float(version)), "second": np.full(size, float(version))}


def check_versions(data):
    """Each row had whole weights, which were those of its version."""
    extras = data.extras
    assert (extras["lowest"] == extras["policy_version"]).all()
    assert (extras["highest"] == extras["policy_version"]).all()


def actor_of(data, env_id):
    return int(data.extras["pid"][data.env_id == env_id][-1])


def kill_actor(data, env_id):
    os.kill(actor_of(data, env_id), signal.SIGKILL)
