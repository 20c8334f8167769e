"""Workers live as long as the trainer, and end with their envs' work saved and nothing left."""

import atexit
import gzip
import os
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import psutil
import pytest

import rollout
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import descendants, is_running, output_of, pids, policy, run

pytestmark = pytest.mark.usefixtures("start_method")


def test_signals_to_the_whole_job_are_the_trainers():
    source = """
        import os, signal, psutil, rollout
        from tests.support.faults import Tracer
        from tests.support.helpers import policy
        heard, me = [], psutil.Process()
        numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT
        for number in numbers:
            signal.signal(number, lambda *_: (heard.append(1), print("heard")))
        with rollout.Pool(lambda: Tracer(delay=0.001), 2, num_workers=2) as pool:
            collector = rollout.Collector(pool, policy)
            for number in numbers:
                for process in [me, *me.children(recursive=True)]:
                    process.send_signal(number)
                assert len(collector.collect(steps=20)) == 40
            pool.add_workers(1)
    """
    assert output_of(source) == "heard\n" * 5


def test_an_envs_own_children_can_still_be_terminated():
    def terminate(env):
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        if not (copy := os.fork()):
            time.sleep(60)
        os.kill(copy, signal.SIGTERM)
        return child.wait(), os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1])

    with rollout.Pool(Tracer, 1) as pool:
        assert pool.apply(terminate) == [(-signal.SIGTERM, -signal.SIGTERM)]


@pytest.mark.filterwarnings("error")
def test_each_env_has_the_whole_timeout_and_closes_on_the_thread_that_built_it(tmp_path):
    class Saves(Tracer):
        def __init__(self):
            super().__init__(log=tmp_path / "log")
            self.database = sqlite3.connect(":memory:")

        def close(self):
            time.sleep(0.7)
            self.database.close()  # raises on another thread
            super().close()

    rollout.Pool(Saves, 4, num_workers=1, close_timeout=2).close()
    assert len((tmp_path / "log").read_text().splitlines()) == 4


def test_an_exception_cuts_short_a_step_but_not_a_close(tmp_path):
    slow = partial(Tracer, Fault(lambda: time.sleep(3.5) or (tmp_path / "saved").touch(), "close"))
    stuck = partial(Tracer, Fault(faults.hang_in_c))
    with (
        pytest.warns(rollout.StallWarning, match=r"in env \[1\].*killed after 3 s"),
        pytest.raises(KeyError),
        rollout.Pool([slow, stuck], num_workers=2) as pool,
    ):
        run(pool, 1)
        raise KeyError
    assert (tmp_path / "saved").exists()


def test_a_crash_in_close_is_reported():
    pool = rollout.Pool([Tracer, partial(Tracer, Fault(faults.segfault, "close"))], num_workers=1)
    with pytest.warns(rollout.StallWarning, match=r"in env \[1\].*SIGSEGV"):
        pool.close()


def test_what_envs_left_open_or_to_their_exit_is_saved(tmp_path):
    class Untidy(Tracer):
        def __init__(self):
            import ctypes
            import tempfile
            import threading

            super().__init__()
            self.cycle = self
            self.text, self.packed = (tmp_path / "text").open("w"), gzip.open(tmp_path / "gz", "wt")  # noqa: SIM115
            self.text.write("row"), self.packed.write("row")
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"row", ctypes.c_void_p(libc.fopen(bytes(tmp_path / "c"), b"w")))
            atexit.register((tmp_path / "handler").write_text, "row")
            threading.Timer(0.3, (tmp_path / "thread").write_text, ["row"]).start()
            self.scratch = tempfile.TemporaryDirectory(dir=tmp_path)

        def __del__(self):
            self.text.write(" and the last")

    rollout.Pool(Untidy, 1).close()
    assert gzip.decompress((tmp_path / "gz").read_bytes()) == b"row"
    found = {path.name: path.read_text() for path in tmp_path.iterdir() if path.name != "gz"}
    assert found == {"text": "row and the last", "c": "row", "handler": "row", "thread": "row"}


def start_daemon(env):
    """With a session of its own, no parent, no environment, and a child."""
    command = ["setsid", "--fork", "sh", "-c", "echo $$; sleep 60; sleep 60"]
    return int(subprocess.Popen(command, stdout=subprocess.PIPE, env={}).stdout.readline())


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
def test_a_simulator_that_left_its_group_ends_with_its_own_worker_and_no_other():
    with rollout.Pool(Tracer, 2, num_workers=2, on_failure="restart") as pool:
        first, second = map(psutil.Process, pool.apply(start_daemon))
        wait_for(first.children)
        (grandchild,) = first.children()
        os.kill(pids(pool)[0], signal.SIGKILL)
        rollout.Collector(pool, policy).collect(steps=3)
        assert [each.is_running() for each in (first, grandchild, second)] == [False, False, True]
    assert not second.is_running()


def test_orphans_leave_no_zombie_and_none_becomes_the_callers():
    with rollout.Pool(Tracer, 4, num_workers=4) as pool:
        before = len(descendants())
        pool.apply(lambda env: [os.system("sleep 0.01 &") for _ in range(5)])
        wait_for(lambda: len(descendants()) == before, 5)
        assert all(map(is_running, descendants()))


@pytest.mark.linux
def test_an_envs_children_and_threads_may_use_every_cpu():
    class Asks(Tracer):
        def step(self, action):
            return *super().step(action)[:4], {"cpus": len(os.sched_getaffinity(0))}

    cpus = len(os.sched_getaffinity(0))
    with rollout.Pool(Asks, 2 * cpus, num_workers=cpus) as pool:
        collector = rollout.Collector(pool, policy, info_keys=["cpus"])
        while pool.stats()["seconds"] < 0.4:  # several of the pool's looks at its workers
            assert (collector.collect(steps=100).infos["cpus"] == cpus).all()


def test_exit_handlers_run_in_a_pool_that_an_executors_thread_has_built(tmp_path):
    def make():
        atexit.register((tmp_path / "saved").touch)
        return gymnasium.make("CartPole-v1")

    with ThreadPoolExecutor(1) as trials:
        trials.submit(lambda: rollout.Pool(make, 1).close()).result()
    assert (tmp_path / "saved").exists()
