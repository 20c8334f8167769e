import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import psutil

import rollout
from tests import ROOT
from tests.support.faults import ACTION, LIFE, STEP, Tracer


def policy(batch):
    return (batch.obs[:, LIFE] + batch.obs[:, STEP]) % 7


def two_workers(fault, kind=Tracer, **options):
    """Four envs on two workers. The last has the fault."""
    envs = [kind, kind, kind, partial(kind, fault)]
    return rollout.Pool(envs, **{"num_workers": 2, "seed": 0} | options)


def sb3_envs(*arguments, **options):
    from rollout.adapters.sb3 import VecEnv  # not at the top, or spawned workers would import torch

    return VecEnv(*arguments, **options)


def failure(kind, call, *args, match=None, **kwargs):
    """The error, of that kind, that the call raises."""
    import pytest  # not at the top, since workers and scripts import this file

    with pytest.raises(kind, match=match) as caught:
        call(*args, **kwargs)
    return caught.value


def run(pool, batches=50):
    for _ in range(batches):
        pool.send(policy(pool.recv(wait_all=True)))


def check_rows(data):
    """Each row is a real step under `policy`, and a life has each of its steps once, in order."""
    assert (data.action == policy(data)).all()
    assert (data.reward == data.action).all()
    expected = np.column_stack([data.obs[:, LIFE], data.obs[:, STEP] + 1, data.action])
    assert (data.next_obs == expected).all()
    assert (data.step == data.obs[:, STEP]).all()
    assert len(set(zip(data.life, data.obs[:, LIFE], strict=True))) == len(set(data.life))
    for life in set(data.life):
        rows = np.flatnonzero(data.life == life)
        assert (np.diff(data.step[rows]) == 1).all()
        assert data.next_row[rows].tolist() == [*rows[1:], -1]


class Audit:
    """Checks batches of single-agent tracers against those before, and counts steps."""

    def __init__(self):
        self.latest = {}  # by env, the observation of its open life
        self.steps = {}
        self.cut = []

    def add(self, batch):
        ends = batch.outcomes
        for env_id, obs, reward, over in zip(
            ends.env_id, ends.next_obs, ends.reward, ends.terminated, strict=True
        ):
            life, step, _ = self.latest.pop(env_id)
            assert obs.tolist() == [life, step + 1, (life + step) % 7]
            assert reward == obs[ACTION]
            self.steps[env_id] = self.steps.get(env_id, 0) + 1
            if not over:
                self.latest[env_id] = obs.tolist()
        for env_id, obs in zip(batch.cut.env_id, batch.cut.obs, strict=True):
            assert obs.tolist() == self.latest.pop(env_id)
            self.cut.append(env_id)
        for env_id, obs, first in zip(batch.env_id, batch.obs, batch.first, strict=True):
            assert first == (env_id not in self.latest) == (obs[STEP] == 0)
            assert obs.tolist() == self.latest.setdefault(env_id, obs.tolist())
        return batch

    def settle(self, pool):
        """Take in what is in flight. Every step that the envs made must then have been seen."""
        while pool.in_flight:
            self.add(pool.recv())
        assert pool.get_attr("steps") == [self.steps.get(env_id, 0) for env_id in pool.env_ids]


def pids(pool):
    return [worker["pid"] for worker in pool.stats()["workers"]]


def is_helper(process):
    """Whether it is one of the servers that `multiprocessing` starts once and keeps."""
    try:
        return "from multiprocessing" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def descendants():
    return [child for child in psutil.Process().children(recursive=True) if not is_helper(child)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def script(source, *arguments, prefix=(), path=None, **options):
    """Python, running `source` in a session of its own, from `path` or else with -c."""
    source = os.environ.get("TEST_PRELUDE", "") + "\n" + textwrap.dedent(source)
    if path:
        path.write_text(source)
    program = [path] if path else ["-c", source]
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*prefix, sys.executable, *program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=options.pop("env", os.environ) | {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1"},
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def output_of(source, *arguments, **options):
    with script(source, *arguments, **options) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output
