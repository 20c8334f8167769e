"""Workers that outnumber the CPUs are forked from one template, and are like any others."""

import os
import random
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import rollout
from rollout import template
from rollout._system import adopt_orphans
from rollout.cpus import usable_cpus
from tests.failures import envs
from tests.failures.envs import Fault, Tracer, wait_for
from tests.failures.helpers import check_rows, failure, is_running, pids, policy, run, script

CROWD = usable_cpus() + 1
crowded = partial(rollout.Pool, num_workers=CROWD, seed=0)


def address_layouts(pool):
    return len(set(pool.apply(lambda env: id(np.ndarray))))


def refuse(_):
    raise PermissionError


def test_they_share_a_layout_but_no_descriptor_and_are_the_callers_only_children():
    before = {child.pid for child in psutil.Process().children()}
    with crowded(Tracer) as pool:
        check_rows(rollout.Collector(pool, policy).collect(steps=20))
        assert address_layouts(pool) == 1
        assert {child.pid for child in psutil.Process().children()} - before == set(pids(pool))
        assert list(map(os.getpgid, pids(pool))) == pids(pool)
        pool.add_workers(1)  # alone, so not forked
        assert len({psutil.Process(pid).num_fds() for pid in pids(pool)}) == 1
    assert not adopt_orphans(False)


def test_where_adopting_is_refused_they_start_alone_with_the_same_random_streams(monkeypatch):
    def draws():
        with crowded(Tracer) as pool:
            return pool.apply(lambda env: (random.random(), np.random.random(), hash("text")))

    forked = draws()
    monkeypatch.setattr(template, "adopt_orphans", refuse)
    assert draws() == forked
    assert len({draw[0] for draw in forked}) == len({draw[1] for draw in forked}) == CROWD


def test_a_caller_that_adopts_orphans_itself_goes_on_doing_so():
    adopt_orphans(True)
    try:
        crowded(Tracer).close()
    finally:
        assert adopt_orphans(False)


@pytest.mark.parametrize(
    ("on_child", "exitcode"), [(signal.SIG_DFL, -signal.SIGKILL), (signal.SIG_IGN, 0)]
)
def test_a_death_is_seen(on_child, exitcode):
    before = signal.signal(signal.SIGCHLD, on_child)
    try:
        with crowded([*[Tracer] * (CROWD - 1), partial(Tracer, Fault(envs.sigkill))]) as pool:
            error = failure(rollout.WorkerDied, run, pool)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert (error.env_ids, error.exitcode) == ([CROWD - 1], exitcode)


def test_a_template_that_dies_fails_only_the_call_that_needed_it(monkeypatch):
    fork = template.Template.fork

    def fork_and_die(self, descriptors):
        pid = fork(self, descriptors)
        os.kill(self._pid, signal.SIGKILL)
        return pid

    monkeypatch.setattr(template.Template, "fork", fork_and_die)
    with rollout.Pool(Tracer, 1) as pool:
        failure(rollout.WorkerDied, pool.add_workers, CROWD, match="could not be forked")
        run(pool)
        assert pool.env_ids == [0]


def test_nothing_outlives_a_caller_that_is_killed_before_it_has_adopted_a_worker():
    source = """
        import os, sys, time, rollout
        from tests.failures.envs import Tracer
        os.setpgid = lambda *_: (print("forked"), time.sleep(60))
        rollout.Pool(Tracer, num_workers=int(sys.argv[1]))
    """
    with script(source, CROWD) as process:
        assert process.stdout.readline() == "forked\n"
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) == 2
        process.kill()
        wait_for(lambda: not any(map(is_running, family)), 5)
