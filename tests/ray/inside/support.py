import contextlib
import os
import time
from pathlib import Path

import numpy as np
import psutil
import ray

import rollout
from rollout import _tree as tree

NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
COLUMNS = ("obs", "action", "reward", "terminated", "truncated", "env_id", "agent", "t", "life")
EPISODE_COLUMNS = ("env_id", "agent", "life", "returns", "lengths", "terminated")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def pool_workers():
    """The pids of live workers in this network namespace, which holds nothing but these tests."""
    found, ours = set(), os.readlink("/proc/self/ns/net")
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            inside = os.readlink(f"/proc/{process.pid}/ns/net") == ours
            if inside and "rollout._worker.main" in " ".join(process.cmdline()):
                found.add(process.pid)
    return found


def assert_same(found, expected, names=(*COLUMNS, "step", "next_row", "next_obs", "infos")):
    for name in names:
        pairs = (tree.leaves(getattr(data, name)) for data in (found, expected))
        for one, other in zip(*pairs, strict=True):
            np.testing.assert_array_equal(one, other, err_msg=name, strict=True)
    if isinstance(found, rollout.Rollout):
        assert_same(found.episodes, expected.episodes, EPISODE_COLUMNS)


def assert_sound(data):
    """Every life runs from its start without a gap, and no observation comes twice.

    For envs whose observations are random.
    """
    for life in np.unique(data.life):
        steps = data.step[data.life == life]
        assert steps.tolist() == list(range(len(steps)))
    obs = data.obs["x"] if isinstance(data.obs, dict) else data.obs
    assert len(np.unique(obs, axis=0)) == len(data)


def by_step(batch):
    return (batch.step + batch.env_id) % 2


def recurrent(batch):
    state = batch.obs["x"] + (0 if batch.state is None else batch.state)
    node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
    uneven = [np.arange(step % 3) for step in batch.step]
    extras = {"state": state, "uneven": tree.objects(uneven), "node": [node] * len(batch)}
    return rollout.Act(state.argmax(1), extras, state)


class Constant:
    """Takes the action that its weights name, and tells which process ran it."""

    def __init__(self, action=0):
        self.action = action

    def set_weights(self, weights):
        self.action = int(weights["action"][0])

    def __call__(self, batch):
        extras = {"pid": np.full(len(batch), os.getpid()), "noise": np.random.random(len(batch))}
        return rollout.Act(np.full(len(batch), self.action), extras)


class Trap(Constant):
    """Once the file `armed` exists, the actor of `env_id` goes on a little, then stands still."""

    def __init__(self, folder, env_id):
        super().__init__()
        self.armed, self.sprung, self.env_id = Path(folder, "armed"), Path(folder, "sprung"), env_id
        self.patience = 5

    def __call__(self, batch):
        if self.env_id in batch.env_id and self.armed.exists():
            self.patience -= 1
            if not self.patience:
                self.armed.rename(self.sprung)
                eventually(lambda: not self.sprung.exists(), 120)
        return super().__call__(batch)
