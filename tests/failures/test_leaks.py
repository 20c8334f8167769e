"""Processes, descriptors and memory are all given back, however things end."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import random
import resource
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

import rollout
from rollout._os.backend import PORTABLE
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import (
    Audit,
    failure,
    is_running,
    output_of,
    policy,
    run,
    script,
    two_workers,
)
from tests.support.namespaces import with_own_dev_shm

pytestmark = pytest.mark.usefixtures("start_method")

STUCK_PARENT = """
    import os, subprocess, sys, time, rollout
    from tests.support import faults
    def make(fault):
        subprocess.Popen(["sleep", "60"], start_new_session=True)
        return faults.Tracer(fault, log=log)
    def stuck():
        print("stuck")
        faults.hang_in_c()
    log, ending = sys.argv[1:]
    pool = rollout.Pool([lambda: make(None), lambda: make(faults.Fault(stuck))], num_workers=2)
    pool.send([0] * len(pool.recv(wait_all=True)))
    if ending == "fork" and not os.fork():  # a copy that holds all of the parent's descriptors
        os.read(0, 1)
        os._exit(0)
    if ending in ("raise", "forget"):
        input()
        sys.exit(0 if ending == "forget" else 1 // 0)
    time.sleep(60)
"""
STATUSES = {
    "raise": 1,
    "forget": 0,
    "terminate": -signal.SIGTERM,
    "kill": -signal.SIGKILL,
    "fork": -signal.SIGKILL,
}


def test_nothing_outlives_a_parent_with_a_stuck_env(tmp_path):
    def end(ending):
        with script(STUCK_PARENT, tmp_path / ending, ending) as process:
            assert process.stdout.readline() == "stuck\n"
            everyone = psutil.Process(process.pid).children(recursive=True)
            family = [each for each in everyone if os.getpgid(each.pid) != process.pid]
            assert len(family) == 7  # the server, and twice a reaper, worker and simulator
            yield
            if STATUSES[ending] < 0:
                process.send_signal(-STATUSES[ending])
            else:
                print(file=process.stdin, flush=True)
            deadline = time.monotonic() + 5
            yield
            wait_for(lambda: not any(map(is_running, family)), deadline - time.monotonic())
            assert process.wait(30) == STATUSES[ending]
            assert len((tmp_path / ending).read_text().splitlines()) == 1  # the healthy env's close
        yield

    # Side by side, since each waits for the same grace period.
    assert len(list(zip(*map(end, STATUSES), strict=True))) == 3


@pytest.mark.parametrize("hang", [faults.hang_in_python, faults.hang_in_c])
def test_an_env_that_blocks_in_close_is_killed_and_the_others_are_closed(hang, tmp_path):
    make = partial(Tracer, log=tmp_path / "log")
    blocked = partial(make, Fault(hang, "close"))
    # Holding the GIL, it would also keep the envs after it from being closed.
    order = [blocked, make] if hang is faults.hang_in_python else [make, blocked]
    pool = rollout.Pool([*order, make, make], num_workers=2, close_timeout=1.5)
    began = time.monotonic()
    words = rf"in env \[{order.index(blocked)}\].*close_timeout=1.5 s(.|\n)*in {hang.__name__}"
    with pytest.warns(rollout.StallWarning, match=words):
        pool.close()
    assert 1.5 <= time.monotonic() - began < 4
    closed = (tmp_path / "log").read_text().splitlines()
    assert len(closed) == len(set(closed)) == 4


def test_close_reaches_envs_behind_a_step_that_never_ends(tmp_path):
    make = partial(Tracer, log=tmp_path / "log")
    factories = [partial(make, Fault(faults.hang_in_python)), make]
    with rollout.Pool(factories, num_workers=1, close_timeout=2) as pool:
        run(pool, 1)
    assert len((tmp_path / "log").read_text().splitlines()) == 2


def test_a_pool_that_is_dropped_is_closed(tmp_path):
    run(rollout.Pool(partial(Tracer, log=tmp_path / "log"), 1), 2)
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def test_killing_everything_leaves_nothing_in_dev_shm():
    source = """
        import rollout
        from tests.support.faults import Tracer
        from tests.support.helpers import run
        rollout.Pool(Tracer, 1, num_workers=0).close()
        print()
        while True:
            with rollout.Pool(Tracer, 2) as pool:
                run(pool, 500)
    """
    before, moments = set(os.listdir("/dev/shm")), random.Random(0)
    for _ in range(3):
        with script(source) as process:
            process.stdout.readline()
            time.sleep(moments.random())
            parent = psutil.Process(process.pid)
            parent.suspend()  # so that it starts and reaps no more
            os.waitpid(process.pid, os.WUNTRACED)
            everyone = [*parent.children(recursive=True), parent]
            for each in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
    wait_for(lambda: set(os.listdir("/dev/shm")) <= before, 2)


def test_descriptors_and_threads_come_back_without_the_garbage_collector():
    me = psutil.Process()
    rollout.Pool(Tracer, 1).close()
    gc.collect()
    gc.disable()
    try:
        before = me.num_fds(), me.num_threads()
        kept = []
        for number in range(200):
            # A worker in this process has the same segments, and starts many times as fast.
            with rollout.Pool(Tracer, 2, num_workers=int(number % 10 == 0)) as pool:
                kept.append(pool.recv())
        wait_for(lambda: me.num_fds() <= before[0] and me.num_threads() <= before[1], 2)
    finally:
        gc.enable()


def test_descriptors_grow_with_workers_not_envs():
    me = psutil.Process()
    with rollout.Pool(Tracer, 1) as pool:
        counts = [me.num_fds()]
        for envs_per_worker in (1, 300):
            pool.add_workers(1, envs_per_worker=envs_per_worker)
            run(pool, 2)
            counts.append(me.num_fds())
        pool.remove_workers(2)
        assert counts == [me.num_fds() + (3 + PORTABLE) * more for more in range(3)]


def test_running_out_of_descriptors_is_an_error_that_leaks_none():
    source = """
        import itertools, resource, psutil, rollout
        from rollout._os.cpus import usable_cpus
        from tests.support.faults import Tracer
        rollout.Pool(Tracer, 1, num_workers=0).close()
        me, most = psutil.Process(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        before = me.num_fds()
        for spare, workers in itertools.product(range(9), (2, usable_cpus() + 1)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (before - 1 + spare, most))
            try:
                rollout.Pool(Tracer, num_workers=workers)
            except OSError:
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
                print(me.num_fds() - before, len(me.children()))
    """
    assert output_of(source) == "0 0\n" * 18


def test_memory_stays_flat_under_ever_new_names_and_keys():
    source = """
        import itertools, numpy as np, rollout
        from tests.support.faults import ACTIONS, OBSERVATIONS
        from tests.support.memory import memory_in_use
        class Mayflies(rollout.drivers.AgentsDriver):
            numbers, obs = itertools.count(), np.int64([0, 0, 0])
            def spaces(self, agent):
                return OBSERVATIONS, ACTIONS
            def reset(self, seed, options):
                return {f"fly {next(self.numbers)}": self.obs for _ in range(8)}, None
            def step(self, actions):
                over, infos = dict.fromkeys(actions, True), {n: {n: n} for n in actions}
                return dict.fromkeys(actions, self.obs), over, over, over, infos
        with rollout.Pool(lambda: Mayflies(None), 64, num_workers=1) as pool:
            collector = rollout.Collector(pool, lambda batch: np.zeros(len(batch.agent_ids), int))
            for calls in (20, 100):
                ends = (collector.collect(steps=20).episodes for _ in range(calls))
                lives = sum(len(list(episodes.infos)) for episodes in ends)
                worker = pool.stats()["workers"][0]["memory_bytes"]
                print(memory_in_use().rss, worker)
        print(lives)
    """
    *sizes, lives = map(int, output_of(source).split())
    assert lives > 10**6
    assert sizes[2] - sizes[0] < 4 * lives and sizes[3] - sizes[1] < 4 * lives  # bytes


@pytest.mark.linux
@pytest.mark.parametrize("size", ["64m", "4k", "64m,ro"])
def test_a_rollout_larger_than_dev_shm(size):
    source = """
        import sys, gymnasium as gym, numpy as np, rollout
        class Frames(gym.Env):
            observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
            action_space = gym.spaces.Discrete(256)
            def reset(self, *, seed=None, options=None):
                return np.zeros((4, 84, 84), np.uint8), {}
            def step(self, action):
                return np.full((4, 84, 84), action, np.uint8), 0, False, False, {}
        with rollout.Pool(Frames, 64, num_workers=2) as pool:
            data = rollout.Collector(pool, lambda batch: batch.step + 1).collect(steps=128)
        print(data.obs.nbytes // 10**6, (data.obs[:, -1, -1, -1] == data.t).all())
    """
    assert output_of(source, prefix=with_own_dev_shm([], f"size={size}")) == "231 True\n"


def test_memory_that_cannot_be_had_is_an_error_with_its_size():
    def cap(env):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # also bounds files in memory
        env.level = bytes(10**7)

    with rollout.Pool(Tracer, 1) as pool:
        pool.apply(cap)
        failure(rollout.EnvError, pool.get_attr, "level", match="in call.*cannot get 33,554,432")
        failure(rollout.EnvError, run, pool, match="cannot get 33,554,432 bytes of shared")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_copy_keeps_its_batches_and_cannot_disturb_the_pool():
    def child(pool, batch, expected, go):
        go.recv()
        assert pickle.dumps(batch.outcomes.next_obs) == expected
        failure(rollout.UsageError, pool.recv, match="forked")
        failure(rollout.UsageError, pool.send, [0] * 4, match="forked")
        pool.close()

    with two_workers(None) as pool:
        audit = Audit()
        pool.send(policy(audit.add(pool.recv(wait_all=True))))
        batch = pool.recv(wait_all=True)
        go, waiting = multiprocessing.Pipe()
        arguments = pool, batch, pickle.dumps(batch.obs), waiting
        copy = multiprocessing.get_context("fork").Process(target=child, args=arguments)
        copy.start()
        for number in range(2000):  # enough to write over all of the rings
            pool.send(policy(audit.add(batch)))
            batch = pool.recv()
            if number == 1500:
                go.send(None)
                copy.join()
        audit.add(batch)
        audit.settle(pool)
        assert copy.exitcode == 0
        copy.close()


def test_a_forked_copy_that_exits_normally_closes_nothing():
    source = """
        import os, sys, rollout
        from tests.support.faults import Tracer
        with rollout.Pool(Tracer, 1) as pool:
            if not os.fork():
                sys.exit()
            os.wait()
            print(len(pool.recv()))
    """
    assert output_of(source) == "1\n"


def test_simulators_end_with_their_pool():
    with rollout.Pool(Tracer, 1) as pool:
        (pid,) = pool.apply(lambda env: subprocess.Popen(["sleep", "60"]).pid)
        simulator = psutil.Process(pid)
    wait_for(lambda: not is_running(simulator), 5)
