"""Sharing a machine: where workers go, and whose CPU time is whose."""

import os
import subprocess
import sys
from unittest.mock import Mock, call

import pytest

from rollout._os.cpus import current_cpu
from rollout._pool import placement
from rollout.runs import machine
from rollout.runs.machine import Reading, contention


@pytest.mark.parametrize("caller", [2, 3, 5])
def test_workers_are_placed_around_their_own_caller(monkeypatch, caller):
    monkeypatch.setattr(placement, "allowed_cpus", lambda: [2, 3, 5])
    monkeypatch.setattr(placement, "current_cpu", lambda: caller)
    sizer = Mock(round_ns=lambda: 1e5, shared=False)
    workers = [Mock(ended=False) for _ in range(3)]
    placer = placement.Placement(sizer)

    def placed(caller_needs_a_cpu):
        sizer.caller_needs_a_cpu.return_value = caller_needs_a_cpu
        placer.update(workers)
        return [worker.link.channel.set_cpu.call_args for worker in workers]

    own = placed(False)
    assert own[-1] == call(caller) and sorted(each.args[0] for each in own) == [2, 3, 5]
    assert placed(True) == [call(caller, onto=False)] * 3
    caller = 3 if caller == 2 else 2
    assert placed(False) == own
    assert placed(True) == [call(caller, onto=False)] * 3


@pytest.mark.linux
def test_a_thread_knows_its_cpu():
    allowed = os.sched_getaffinity(0)
    try:
        for cpu in sorted(allowed)[:2]:
            os.sched_setaffinity(0, [cpu])
            assert current_cpu() == cpu
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_simulator_that_an_env_starts_belongs_to_the_run():
    script = "import os; os.fork() or print(os.getpid(), flush=True); os.read(0, 1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Sc", script], **pipes) as child:
        grandchild = int(child.stdout.readline())
        assert machine.Machine().read().queued_seconds.keys() >= {child.pid, grandchild}


@pytest.mark.parametrize(("quota", "held"), [(8, 0.75), (4, 0.5), (2, 0)])
def test_other_programs_count_only_where_they_take_the_runs_cpus(monkeypatch, quota, held):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: range(8))
    monkeypatch.setattr(machine, "usable_cpus", lambda: quota)
    before, after = Reading(10, 5, {1: 3, 2: 1}), Reading(12, 17, {1: 4, 3: 9})
    assert contention(before, after) == (held, 0.5)
