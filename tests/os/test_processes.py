"""What each back end must do for processes, in its own way."""

import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

import rollout
from rollout._os.backend import PORTABLE
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import failure, is_running, pids, run, script

pytestmark = pytest.mark.usefixtures("start_method")

DAEMON = "import os, time; os.fork() and os._exit(0); print(os.getpid(), flush=1); time.sleep(60)"


def test_a_crash_ends_a_workers_daemons_and_no_others():
    def start(env):
        """One has lost its parent, and the other its environment."""
        alone = partial(subprocess.Popen, stdout=subprocess.PIPE, start_new_session=True)
        daemon = alone([sys.executable, "-Sc", DAEMON])
        daemon.wait()
        return int(daemon.stdout.readline()), alone(["/bin/sleep", "60"], env={}).pid

    with rollout.Pool(Tracer, 2, num_workers=2) as pool:
        first, second = ([psutil.Process(pid) for pid in own] for own in pool.apply(start))
        for pid in pids(pool):  # which has the portable reaper look, as it does now and then
            os.kill(psutil.Process(pid).ppid(), signal.SIGCHLD)
        time.sleep(0.5)
        os.kill(pids(pool)[0], signal.SIGKILL)
        failure(rollout.WorkerDied, run, pool, 10**6)
        assert list(map(is_running, first + second)) == [False, False, True, True]
    assert not any(map(is_running, second))


def test_a_stuck_worker_ends_when_all_above_it_are_killed():
    source = """
        import os, time, rollout
        from tests.support import faults
        def stuck():
            print(os.getpid())
            faults.hang_in_c()
        pool = rollout.Pool(lambda: faults.Tracer(faults.Fault(stuck)), 1)
        pool.send([0] * len(pool.recv()))
        time.sleep(60)
    """
    with script(source) as process:
        worker = psutil.Process(int(process.stdout.readline()))
        for ancestor in reversed(worker.parents()[:3]):
            ancestor.kill()
        wait_for(lambda: not is_running(worker), 5)


def test_the_workers_cpu_time_counts_as_that_of_the_callers_children():
    def burn():
        end = time.process_time() + 0.3
        while time.process_time() < end:
            pass
        faults.sigkill()

    def children():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = children()
    with rollout.Pool(partial(Tracer, Fault(burn)), 1) as pool:
        failure(rollout.WorkerDied, run, pool)
        used = pool.stats()["workers"][0]["cpu_seconds"]
    assert children() - before >= used >= 0.3


def test_only_a_spawned_worker_of_the_portable_back_end_is_not_a_fork(start_method):
    with rollout.Pool(Tracer, 1) as pool:
        worker = psutil.Process(pids(pool)[0])
        fresh = worker.cmdline() != worker.parent().cmdline()
    assert fresh == (PORTABLE and start_method == "spawn")
