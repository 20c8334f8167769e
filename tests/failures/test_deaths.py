"""Workers that end, and envs that raise, under the default `on_failure="raise"`."""

import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

import rollout
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import (
    check_rows,
    failure,
    is_running,
    pids,
    policy,
    run,
    two_workers,
)

pytestmark = pytest.mark.usefixtures("start_method")

DEATHS = {
    faults.sigkill: (-signal.SIGKILL, "killed by SIGKILL"),
    faults.segfault: (-signal.SIGSEGV, "killed by SIGSEGV"),
    faults.quiet_exit: (0, "exited with code 0"),
}


@pytest.mark.parametrize("phase", ["build", "reset", "step"])
@pytest.mark.parametrize("death", DEATHS)
def test_a_death_names_its_envs_phase_and_signal(death, phase):
    factories = [Tracer, partial(Tracer, Fault(death, phase))]
    with (
        pytest.raises(rollout.WorkerDied) as caught,
        rollout.Pool(factories, num_workers=1, first_env_id=10) as pool,
    ):
        run(pool)
    error, (exitcode, words) = caught.value, DEATHS[death]
    assert (error.env_ids, error.phase, error.exitcode) == ([10, 11], phase, exitcode)
    assert f"{words} while in {phase} of env 11" in str(error)
    assert ("in segfault" in str(error)) == (death is faults.segfault)  # its stack
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_a_death_is_raised_within_a_second_and_by_every_later_call():
    with rollout.Pool(partial(Tracer, delay=0.002), 4, num_workers=2, min_process_steps=1) as pool:
        run(pool, 2)
        os.kill(pids(pool)[1], signal.SIGKILL)
        killed_at = time.monotonic()
        with pytest.raises(rollout.WorkerDied, match="envs 2 to 3"):
            while time.monotonic() < killed_at + 1:  # the other worker keeps batches coming
                pool.send(policy(pool.recv()))
        for call in (pool.recv, pool.reset, pool.render, partial(pool.send, [0])):
            with pytest.raises(rollout.WorkerDied, match="envs 2 to 3"):
                call()


def test_a_death_shows_and_ends_the_simulator_that_outlives_the_worker():
    def start_simulator(env):
        return subprocess.Popen(["sleep", "60"], close_fds=False).pid

    with rollout.Pool(partial(Tracer, Fault(faults.segfault)), 1) as pool:
        simulator = psutil.Process(pool.apply(start_simulator)[0])
        with pytest.raises(rollout.WorkerDied):
            run(pool)
        wait_for(lambda: not is_running(simulator), 5)


def test_a_death_inside_apply_is_raised_there():
    with rollout.Pool(Tracer, 1) as pool, pytest.raises(rollout.WorkerDied) as caught:
        pool.apply(lambda env: faults.sigkill())
    assert caught.value.phase == "call"


def test_a_death_shows_in_a_caller_that_ignores_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with rollout.Pool(partial(Tracer, Fault(faults.sigkill)), 1) as pool:
            assert failure(rollout.WorkerDied, run, pool).exitcode == -signal.SIGKILL
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(("phase", "nth"), [("build", 1), ("reset", 1), ("step", 3), ("reset", 2)])
def test_an_exception_arrives_with_its_env_phase_and_traceback(phase, nth, num_workers, tmp_path):
    log = tmp_path / "log"
    factories = [partial(Tracer, log=log), partial(Tracer, Fault(faults.boom, phase, nth))]
    with (
        pytest.raises(rollout.EnvError) as caught,
        rollout.Pool(factories, num_workers=num_workers) as pool,
    ):
        run(pool)
    error = caught.value
    assert (error.env_ids, error.phase) == ([1], phase)
    assert str(error).startswith(f"env 1 failed in {phase}: ZeroDivisionError: the simulator fell")
    assert "in boom" in str(error)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert len(log.read_text().splitlines()) == 1  # the healthy env was closed


@pytest.mark.parametrize(
    ("what", "words"),
    [
        (faults.raise_awkward, "Awkward: 7 at the gate: no key"),
        (faults.raise_with_lock, "locked out"),
        (partial(sys.exit, 3), "SystemExit: 3"),
    ],
)
def test_an_exception_that_cannot_travel_still_tells_its_story(what, words):
    with rollout.Pool(partial(Tracer, Fault(what)), 1) as pool:
        error = failure(rollout.EnvError, run, pool)
    assert words in str(error)
    assert "Traceback" in str(error)


def test_failures_of_the_same_moment_are_all_listed(tmp_path):
    def together(what):
        (tmp_path / str(os.getpid())).touch()
        wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
        what()

    whats = faults.boom, faults.raise_awkward, faults.raise_with_lock, faults.boom
    factories = [partial(Tracer, Fault(partial(together, what))) for what in whats]
    with rollout.Pool(factories, num_workers=2) as pool:
        error = failure(rollout.EnvError, run, pool)
    assert error.env_ids == [0, 1, 2, 3]
    assert all(words in str(error) for words in ("4 failures", "fell over", "no key", "locked"))


def test_a_factory_that_the_worker_cannot_unpickle_is_a_build_error():
    class Trap:
        def __call__(self):
            return Tracer()

        def __reduce__(self):
            return __import__, ("a_module_that_is_not_there",)

    with pytest.raises(rollout.EnvError, match=r"failed in build.*a_module_that_is_not_there"):
        rollout.Pool(Trap(), 1, start_method="spawn")


def test_flush_after_a_failure_returns_the_good_rows():
    with two_workers(Fault(faults.segfault, nth=8)) as pool:
        collector = rollout.Collector(pool, policy)
        with pytest.raises(rollout.WorkerDied):
            collector.collect(steps=20)
        data = collector.flush()
    check_rows(data)
    assert 6 <= (data.env_id == 3).sum() <= 7


def test_an_error_in_close_is_raised_after_all_envs_are_closed(tmp_path):
    make = partial(Tracer, log=tmp_path / "log")
    pool = rollout.Pool([partial(make, Fault(faults.boom, "close")), make], num_workers=1)
    with pytest.raises(rollout.EnvError, match="env 0 failed in close"):
        pool.close()
    pool.close()
    assert len((tmp_path / "log").read_text().splitlines()) == 2
