import os
import signal
import threading
from functools import partial

import psutil
import pytest

import rollout
from rollout.actors import Collector, call_thread
from rollout.actors.local import supervisor
from tests.actors.support import Weighted, actor_of, check_versions, kill_actor, weights_of
from tests.support import faults
from tests.support.faults import Course, Fault, Tracer, wait_for
from tests.support.helpers import check_rows, is_running, policy, script

SMALL = {"actors": 2, "num_envs": 2, "num_workers": 1}


def test_a_killed_actor_is_an_error_and_leaves_nothing_behind():
    with Collector(Tracer, Weighted(), **SMALL) as collector:
        first = collector.collect(steps=5)
        family = psutil.Process(actor_of(first, 2)).children(recursive=True)
        kill_actor(first, 2)
        with pytest.raises(rollout.WorkerDied, match=r"actor 1 \(envs 2 to 3\).*SIGKILL") as raised:
            collector.collect(steps=5)
        assert (raised.value.env_ids, raised.value.exitcode) == ([2, 3], -signal.SIGKILL)
        assert family and not any(map(is_running, family))
        check_rows(rollout.concat([first, collector.flush()]))
        with pytest.raises(rollout.WorkerDied):
            collector.get_attr("level")
        assert collector.stats()["rows"] and collector.state_dict()


@pytest.mark.parametrize("lag", [0, 1])
def test_a_replacement_has_the_weights_and_the_kept_settings(lag):
    keywords = {"on_failure": "restart", "max_restarts": 2, "lag": lag, "seed": 0}
    with Collector(Course, Weighted(), **SMALL, **keywords) as collector:
        collector.set_attr("level", 1)
        collector.set_attr("level", 2, [0, 3])
        collector.call("advance", keep=True)
        collector.set_attr("level", 5, [3])
        with pytest.raises(rollout.EnvError):
            collector.apply([Course.advance, lambda env: faults.boom()], [2, 3], keep=True)
        collector.call("close")
        settings = collector.apply(lambda env: (env.level, env.bonus))
        collector.set_weights(weights_of(1))
        parts = [collector.collect(steps=10)]
        kill_actor(parts[0], 2)
        with pytest.warns(rollout.RestartWarning, match=r"(?s)actor 1.*call\('close'\)"):
            parts += [collector.collect(steps=10) for _ in range(2)]
        kill_actor(parts[0], 0)
        with pytest.warns(rollout.RestartWarning, match="actor 0"):
            assert collector.apply(lambda env: (env.level, env.bonus)) == settings
        parts += [collector.collect(steps=10) for _ in range(2)]
        assert collector.stats()["restarts"] == 2
        kill_actor(parts[-1], 0)
        with pytest.raises(rollout.WorkerDied, match="Giving up after max_restarts=2"):
            for _ in range(2):
                collector.collect(steps=10)
    assert all(data.env_id.tolist() == [0, 1, 2, 3] * 10 for data in parts)
    data = rollout.concat(parts)
    check_rows(data)
    check_versions(data)
    assert len(set(data.extras["own"])) == len(data)


def test_the_learner_is_warned_of_a_worker_s_restart(tmp_path):
    env = partial(Tracer, Fault(faults.sigkill, nth=3, once=tmp_path / "once"))
    with Collector(env, policy, num_envs=1, on_failure="restart") as collector:
        with pytest.warns(rollout.RestartWarning, match="SIGKILL"):
            data = collector.collect(steps=9)
        assert len(data) == 9 and collector.stats()["restarts"] == 1
    check_rows(data)


def test_errors_arrive_as_themselves_and_lose_no_rows():
    with Collector(partial(Tracer, Fault(faults.boom, nth=4)), policy, num_envs=1) as collector:
        for broken, error, message in [
            (faults.boom, ZeroDivisionError, "fell over"),
            (faults.raise_awkward, RuntimeError, "Awkward: 7 at the gate"),
            (faults.raise_with_lock, RuntimeError, "locked out"),
        ]:
            collector.policy = lambda batch, broken=broken: broken()
            with pytest.raises(error, match=message) as raised:
                collector.collect(steps=9)
            assert "in <lambda>" in str(raised.value.__cause__)
        collector.policy = policy
        with pytest.raises(rollout.EnvError, match="env 0 failed in step") as raised:
            collector.collect(steps=9)
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
        assert collector.flush().step.tolist() == [0, 1, 2]
    with pytest.raises(rollout.EnvError, match="failed in build"):
        Collector("Missing-v0", policy, num_envs=1)
    with pytest.raises(rollout.EnvError, match="failed in close"):
        Collector(partial(Tracer, Fault(faults.boom, "close")), policy, num_envs=1).close()


def test_a_crash_in_the_policy_is_told_with_its_stack():
    crashing = Collector(Tracer, lambda batch: faults.segfault(), num_workers=0)
    with crashing, pytest.raises(rollout.WorkerDied, match=r"(?s)SIGSEGV.*in segfault"):
        crashing.collect(steps=1)


def interrupt_at(path, call):
    def press():
        wait_for(path.exists)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=press)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        call()
    thread.join()


def test_a_policy_that_hangs_loses_no_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(call_thread, "_GRACE_SECONDS", 0.1)
    fault = Fault(faults.hang_in_python, nth=5, once=tmp_path / "hangs")
    hanging = lambda batch: fault("step") or policy(batch)  # noqa: E731
    with Collector(partial(Tracer, log=tmp_path / "log"), hanging, num_envs=1, lag=1) as collector:
        interrupt_at(fault.once, partial(collector.collect, steps=50))
        assert collector.flush().step.tolist() == [0, 1, 2, 3]
    assert (tmp_path / "log").exists()


def test_ctrl_c_ends_a_start_that_hangs(tmp_path):
    fault = Fault(faults.hang_in_python, "build", once=tmp_path / "hangs")
    interrupt_at(fault.once, partial(Collector, partial(Tracer, fault), policy, num_envs=1))


def test_close_ends_an_actor_that_does_not_answer(monkeypatch):
    monkeypatch.setattr(supervisor, "_CLOSE_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "_EXIT_SECONDS", 0.1)
    collector = Collector(Tracer, Weighted(), num_envs=1)
    actor = psutil.Process(actor_of(collector.collect(steps=3), 0))
    actor.suspend()
    assert collector.stats()["rows"]
    with pytest.warns(rollout.StallWarning, match="actor 0 .* did not close its envs"):
        collector.close()
    assert not is_running(actor)


def test_an_actor_that_is_stopped_is_killed_after_step_timeout():
    with Collector(Tracer, Weighted(), num_envs=1, step_timeout=1) as collector:
        os.kill(actor_of(collector.collect(steps=1), 0), signal.SIGSTOP)
        with pytest.raises(rollout.WorkerDied, match="stopped, and killed after step_timeout=1 s"):
            collector.collect(steps=1)


def test_a_fork_or_another_thread_of_the_learner_cannot_disturb_it():
    with Collector(Tracer, policy, num_envs=1) as collector:
        if not (child := os.fork()):
            try:
                collector.close()
                collector.collect(steps=1)
            except rollout.UsageError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        refused = []

        def intrude():
            with pytest.raises(rollout.UsageError, match="another thread"):
                collector.collect(steps=1)
            refused.append(collector.stats())

        def heed():
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()

        collector.heed = heed
        assert len(collector.collect(steps=3)) == 3 and refused


LEARNER = """
    import signal, sys
    from functools import partial
    import numpy as np, rollout.actors
    from tests.support.faults import Tracer
    from tests.support.helpers import check_rows, policy

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    env = partial(Tracer, log=sys.argv[1], delay=0.001)
    with rollout.actors.Collector(env, policy, actors=2, num_envs=1, lag=1) as collector:
        parts = [collector.collect(steps=2), collector.flush()]
        try:
            print("collecting")
            collector.collect(steps=10**9)
        except KeyboardInterrupt:
            data = rollout.concat([*parts, collector.flush()])
        check_rows(data)
        print(np.bincount(data.env_id).tolist() == collector.get_attr("steps"))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_job_closes_the_envs_and_leaves_nothing(tmp_path, number):
    with script(LEARNER, tmp_path / "log", path=tmp_path / "unguarded.py") as learner:
        assert learner.stdout.readline() == "collecting\n"
        family = psutil.Process(learner.pid).children(recursive=True)
        for pid in [learner.pid] + [each.pid for each in family] * (number != signal.SIGKILL):
            os.kill(pid, number)
        assert learner.stdout.read() == ("" if number == signal.SIGKILL else "True\n")
    wait_for(lambda: not any(map(is_running, family)))
    assert len((tmp_path / "log").read_text().splitlines()) == 2
