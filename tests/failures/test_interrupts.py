"""Ctrl-C, and other signals whose handlers raise."""

import contextlib
import gc
import os
import random
import signal
import sys
import time
import traceback
from functools import partial

import psutil
import pytest

import rollout
from rollout._os.cpus import usable_cpus
from rollout._os.interrupts import Deferral
from tests.support import faults
from tests.support.faults import Fault, Tracer, wait_for
from tests.support.helpers import (
    Audit,
    check_rows,
    descendants,
    failure,
    policy,
    run,
    script,
    two_workers,
)

# These tests need SIGALRM for themselves.
pytestmark = pytest.mark.timeout(180, method="thread")


@pytest.fixture(autouse=True)
def no_code_of_others_in_the_collector():
    """Python drops a Ctrl-C that lands in a finalizer, or in a callback such as Hypothesis's."""
    gc.collect()
    callbacks, gc.callbacks[:] = gc.callbacks.copy(), []
    yield
    gc.callbacks[:] = callbacks


@contextlib.contextmanager
def alarm(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield partial(signal.setitimer, signal.ITIMER_REAL)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupted(seconds, method, *args, **kwargs):
    """The result of `method`, or None if Ctrl-C, pressed after `seconds`, came while it ran."""
    pressed = False

    def press(*_):
        nonlocal pressed
        stack = traceback.walk_stack(sys._getframe())
        if not pressed and any(frame.f_code is method.__code__ for frame, _ in stack):
            pressed = True
            signal.raise_signal(signal.SIGINT)

    with alarm(press) as set_timer:
        set_timer(max(seconds, 1e-6), 1e-3)  # again, if it comes before the call
        try:
            result = method(*args, **kwargs)
        except KeyboardInterrupt:
            return None
        finally:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not pressed, "Ctrl-C was swallowed"
    return (result,)


def insist(moment, method, *args, **kwargs):
    """Call until it gets through. Returns the result, and how often it was interrupted."""
    count = 0
    while not (result := interrupted(moment() * (1 + count), method, *args, **kwargs)):
        count += 1
    return result[0], count


@pytest.fixture
def moment():
    """Mostly short times, since the calls are short."""
    generator = random.Random(0)
    return lambda: 10 ** generator.uniform(-5.7, -3.3)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_no_step_is_lost_or_repeated_by_recv_send_and_apply(num_workers, moment):
    counts = dict.fromkeys(["recv", "send", "apply"], 0)
    with two_workers(None, num_workers=num_workers) as pool:
        audit = Audit()
        while min(counts.values()) < 100:
            batch, count = insist(moment, pool.recv)
            counts["recv"] += count
            counts["send"] += insist(moment, pool.send, policy(audit.add(batch)).tolist())[1]
            if counts["apply"] < 300:
                levels, count = insist(moment, pool.apply, lambda env: env.level)
                counts["apply"] += count
                assert levels == [0] * 4
        audit.settle(pool)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_interrupted_collect_keeps_its_rows(num_workers, moment):
    with two_workers(None, num_workers=num_workers) as pool:
        collector, parts, total = rollout.Collector(pool, policy), [], 0
        while total < 200:
            data, count = insist(moment, collector.collect, steps=10)
            assert len(data) == 40
            finished = interrupted(5 * moment(), collector.collect, total=40)
            parts += [data, finished[0] if finished else insist(moment, collector.flush)[0]]
            total += count
        data = rollout.concat(parts)
        assert pool.get_attr("steps") == [(data.env_id == env_id).sum() for env_id in range(4)]
    check_rows(data)
    assert not data.truncated.any()


def test_an_interrupted_evaluate_leaves_every_env_in_use(moment):
    with two_workers(None) as pool:
        collector = rollout.Collector(pool, policy)
        for _ in range(30):
            interrupted(10 * moment(), collector.evaluate, 5)
            data = collector.collect(steps=3)
            check_rows(data)
            assert len(data) == 12


@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
def test_restarts_go_through_under_a_hail_of_interrupts(moment):
    factory = partial(Tracer, Fault(faults.sigkill, nth=8))
    with rollout.Pool(factory, 1, on_failure="restart") as pool:
        collector = rollout.Collector(pool, policy)
        while not (finished := interrupted(10 * moment(), collector.collect, steps=20)):
            pass
    check_rows(finished[0])
    assert finished[0].truncated.nonzero()[0].tolist() == [6, 13]


@pytest.mark.usefixtures("start_method")
def test_interrupted_adding_and_removing_leave_the_books_straight():
    with rollout.Pool(Tracer, 1) as pool:
        audit = Audit()
        for seconds in (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 10):
            interrupted(seconds, pool.add_workers, 1)
            assert pool.num_workers == pool.num_envs
        while pool.num_workers > 1:
            pool.send(policy(audit.add(pool.recv(wait_all=True))))
            seconds = 1e-5 if seconds == 10 else 2 * seconds
            interrupted(seconds, pool.remove_workers, 1)
            assert pool.num_workers == pool.num_envs
        audit.settle(pool)
        wait_for(
            lambda: pool.get_attr("steps") and len(descendants()) == 3
        )  # with server and reaper


@pytest.mark.parametrize("seconds", [1e-5, 1e-4, 1e-3, 0.3])
def test_an_interrupted_close_can_be_finished(seconds):
    before = descendants()
    pool = rollout.Pool(partial(Tracer, Fault(partial(time.sleep, 0.5), "close")), 1)
    interrupted(seconds, pool.close)
    pool.close()
    assert descendants() == before


@pytest.mark.parametrize("num_workers", [2, usable_cpus() + 1])
@pytest.mark.parametrize("seconds", [1e-3, 1e-2, 0.1, 0.5])
@pytest.mark.usefixtures("start_method")
def test_an_interrupted_start_leaves_nothing(seconds, num_workers):
    pool = rollout.Pool.__new__(rollout.Pool)
    factory = partial(Tracer, Fault(faults.hang_in_python, "build"))
    before = descendants()
    assert not interrupted(seconds, pool.__init__, factory, num_workers=num_workers)
    assert descendants() == before


@pytest.mark.parametrize("call", ["pool.recv()", "collector.collect(steps=1)"])
@pytest.mark.usefixtures("start_method")
def test_ctrl_c_in_a_terminal_reaches_only_the_parent_and_soon(call, tmp_path):
    source = f"""
        import sys, time, pathlib, rollout
        from tests.support.faults import Fault, Tracer, wait_for
        gate = pathlib.Path(sys.argv[1])
        def block():
            print("blocked")
            wait_for(gate.exists)
        with rollout.Pool(lambda: Tracer(Fault(block)), 1) as pool:
            collector = rollout.Collector(pool, lambda batch: [3])
            pool.send([3] * len(pool.recv()))
            try:
                {call}
            except KeyboardInterrupt:
                print(time.monotonic())
            gate.touch()
            print(pool.recv().outcomes.reward, pool.get_attr("steps"))
    """
    with script(source, tmp_path / "gate") as process:
        assert process.stdout.readline() == "blocked\n"
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        os.killpg(process.pid, signal.SIGINT)
        pressed_at = time.monotonic()
        assert float(process.stdout.readline()) - pressed_at < 0.5
        assert process.stdout.read() == "[3.] [1]\n"
        assert process.wait() == 0


@pytest.mark.parametrize("through_collector", [False, True])
def test_a_second_ctrl_c_stops_an_env_that_hangs_in_this_process(through_collector):
    with rollout.Pool(partial(Tracer, Fault(faults.hang_in_python)), 1, num_workers=0) as pool:
        presses = []

        def press(*_):
            presses.append(True)
            signal.raise_signal(signal.SIGINT)

        with alarm(press) as set_timer, pytest.raises(KeyboardInterrupt):
            set_timer(0.3, 0.8)
            rollout.Collector(pool, policy).collect(steps=1) if through_collector else run(pool)
        assert len(presses) == 2
        failure(rollout.EnvError, pool.recv, match="KeyboardInterrupt")


def test_a_handler_that_closes_the_pool_ends_the_call(tmp_path):
    factory = partial(Tracer, Fault(partial(time.sleep, 1)))
    with rollout.Pool(factory, 1) as pool, alarm(lambda *_: pool.close()) as set_timer:
        run(pool, 1)
        set_timer(0.1)
        failure(rollout.UsageError, pool.recv, match="closed")


def test_a_held_signal_runs_its_own_handler_once_afterwards():
    heard = []
    before = signal.signal(signal.SIGTERM, handler := lambda *_: heard.append("handler"))
    try:
        with Deferral():
            with Deferral():
                signal.raise_signal(signal.SIGTERM)
            heard.append("update")
        assert heard == ["update", "handler"]
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_schedulers_signal_waits_for_the_step_as_ctrl_c_does(number):
    def warn_of_the_time_limit(env):
        if env.__dict__.pop("signals", False):
            signal.raise_signal(number)

    before = signal.signal(number, lambda *_: sys.exit())
    try:
        with rollout.Pool("CartPole-v1", 2, num_workers=0, probe=warn_of_the_time_limit) as pool:
            collector = rollout.Collector(pool, lambda batch: batch.step % 2)
            collector.collect(steps=1)
            pool.apply(lambda env: setattr(env, "signals", True), [0])
            with pytest.raises(SystemExit):
                collector.collect(steps=5)
            assert len(collector.collect(steps=5)) == 10
    finally:
        signal.signal(number, before)
