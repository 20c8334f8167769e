"""Envs that stand still, and pools that only seem to."""

import os
import signal
import time
import warnings
from functools import partial

import psutil
import pytest

import rollout
from rollout._pool import watchdog
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import failure, pids, policy, run, script

pytestmark = pytest.mark.usefixtures("start_method")


def hanging(hang, phase="step", marker=None, **options):
    stuck = partial(Tracer, Fault(hang, phase, once=marker))
    return rollout.Pool([Tracer, stuck], num_workers=1, **options)


@pytest.mark.parametrize("hang", [faults.hang_in_python, faults.hang_in_c])
def test_a_hang_gives_one_warning_with_the_env_and_its_stack(hang, monkeypatch, tmp_path):
    assert watchdog.STALL_SECONDS == 60
    with hanging(hang, marker=tmp_path / "stuck") as pool:
        run(pool, 1)
        wait_for((tmp_path / "stuck").exists)
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.3)
        with pytest.warns(rollout.StallWarning) as caught:
            while not caught:
                pool.recv(0.1, wait_all=True)
            pool.recv(0.8, wait_all=True)
        os.kill(pids(pool)[0], signal.SIGKILL)
        failure(rollout.WorkerDied, pool.recv, wait_all=True)
    (warning,) = caught
    assert "in step of env 1" in str(warning.message)
    assert f"in {hang.__name__}" in str(warning.message)


def test_a_slow_build_warns_and_does_not_time_out(monkeypatch):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.5)
    with pytest.warns(rollout.StallWarning) as caught:
        hanging(partial(time.sleep, 1.5), "build", step_timeout=0.2).close()
    assert "in build of env 1" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("hang", "phase", "stack"),
    [
        (faults.hang_in_python, "reset", "in hang_in_python"),
        (faults.hang_in_c, "step", "in hang_in_c"),
        (faults.stop, "step", "did not report its stack"),
    ],
)
def test_step_timeout_makes_a_hang_a_failure(hang, phase, stack):
    with hanging(hang, phase, step_timeout=0.5) as pool:
        error = failure(rollout.StepTimeout, run, pool)
    assert (error.env_ids, error.phase) == ([0, 1], phase)
    assert f"step_timeout=0.5 s while in {phase} of env 1" in str(error)
    assert stack in str(error)


def test_step_timeout_catches_a_worker_that_was_stopped_while_idle():
    with rollout.Pool(Tracer, 1, step_timeout=0.5) as pool:
        os.kill(pids(pool)[0], signal.SIGSTOP)
        failure(rollout.StepTimeout, run, pool)


def test_step_timeout_is_for_one_step_not_for_a_workers_round():
    with rollout.Pool(partial(Tracer, delay=0.1), 24, num_workers=1, step_timeout=1) as pool:
        run(pool, 1)
        assert len(pool.recv(wait_all=True).outcomes) == 24


def test_nothing_times_out_or_burns_cpu_while_the_learner_trains(monkeypatch):
    with rollout.Pool(partial(Tracer, delay=0.15), 1, step_timeout=1) as pool:
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 1)
        run(pool, 1)
        batch = pool.recv()  # the watch has seen the worker in this step
        worker = psutil.Process(pids(pool)[0])
        before = sum(worker.cpu_times()[:2])
        time.sleep(3)
        assert sum(worker.cpu_times()[:2]) - before < 0.03
        worker.suspend()  # a worker that is slow to wake up
        pool.send(policy(batch))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert not pool.recv(0.05)
        worker.resume()
        assert len(pool.recv().outcomes) == 1


def test_a_job_that_was_suspended_does_not_time_out():
    source = """
        import os, signal, rollout
        from tests.support.faults import Tracer
        with rollout.Pool(lambda: Tracer(delay=0.3), 1, step_timeout=1) as pool:
            pool.send([0] * len(pool.recv()))
            pool.recv(0.15)
            os.kill(pool.stats()["workers"][0]["pid"], signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            while pool.in_flight:
                pool.recv()
    """
    with script(source) as process:
        parent = psutil.Process(process.pid)
        wait_for(lambda: parent.status() == psutil.STATUS_STOPPED)
        time.sleep(1.2)
        (worker,) = [each for each in parent.children(recursive=True) if not each.children()]
        parent.resume()
        time.sleep(0.05)
        worker.resume()
        assert process.wait(30) == 0


def test_other_workers_keep_going_during_a_slow_reset(tmp_path):
    gate = tmp_path / "gate"
    slow = partial(Tracer, Fault(partial(wait_for, gate.exists), "reset", 2))
    with rollout.Pool([slow, Tracer], num_workers=2) as pool:
        steps = [0, 0]
        while steps[0] < 4 or steps[1] < 60:
            batch = pool.recv()
            for env_id in batch.outcomes.env_id:
                steps[env_id] += 1
            if steps[0] < 4:
                steps[1] = 0
            pool.send(policy(batch))
        assert steps[0] == 4  # its fifth step ends the episode
        gate.touch()
        assert 0 in pool.recv(wait_all=True).outcomes.env_id
