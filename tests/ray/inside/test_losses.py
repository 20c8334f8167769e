import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pytest

import rollout
import rollout.ray
from rollout.ray import supervisor
from rollout.runs import runner
from tests.ray.inside.support import NODE, Trap, assert_sound, by_step, eventually, pool_workers
from tests.support.envs import Noisy, Scripted
from tests.support.faults import Fault, Tracer

pytestmark = pytest.mark.usefixtures("cluster")


@contextmanager
def in_mid_collection(trap, strike):
    def spring():
        eventually(trap.sprung.exists)
        strike()

    with ThreadPoolExecutor() as thread:
        trap.armed.touch()
        struck = thread.submit(spring)
        yield
        struck.result()
    trap.sprung.unlink()


def killer(data, env_id):
    return partial(os.kill, int(data.extras["pid"][data.env_id == env_id][-1]), signal.SIGKILL)


def segment_holders(pid):
    """A function that lists who still maps the shared memory of this worker."""

    def segments(process):
        with open(f"/proc/{process}/maps") as maps:
            return {tuple(line.split()[3:5]) for line in maps if line.split()[1] == "rw-s"}

    def holds(process):
        try:
            return bool(segments(process) & own)
        except OSError:  # it has ended, or is not ours
            return False

    own = segments(pid)
    return lambda: list(filter(holds, psutil.pids()))


def test_a_killed_actor_is_an_error_and_leaves_nothing_behind(tmp_path):
    trap = Trap(tmp_path, env_id=2)
    with rollout.ray.Collector(Noisy, trap, actors=2, num_envs=2) as collector:
        first = collector.collect(steps=5)
        worker = collector.stats()["workers"][1]["pid"]
        holders = segment_holders(worker)
        assert worker in pool_workers() and len(holders()) >= 2
        lost = pytest.raises(rollout.WorkerDied, match=r"actor 1 \(envs 2 to 3\) was lost")
        with in_mid_collection(trap, killer(first, 2)), lost as raised:
            collector.collect(steps=20)
        assert raised.value.env_ids == [2, 3]
        eventually(lambda: worker not in pool_workers() and not holders())

        rest = collector.flush()
        assert set(rest.env_id) == {0, 1}
        assert_sound(rollout.concat([first, rest]))
        with pytest.raises(rollout.WorkerDied):
            collector.collect(steps=1)
    assert len(collector.flush()) == 0


@pytest.mark.parametrize("lag", [0, 1])
def test_a_killed_actor_is_replaced_up_to_max_restarts(tmp_path, lag):
    trap = Trap(tmp_path, env_id=2)
    keywords = {"on_failure": "restart", "max_restarts": 2, "lag": lag, "num_workers": 0}
    with rollout.ray.Collector(Noisy, trap, actors=2, num_envs=2, seed=0, **keywords) as collector:
        collector.set_weights({"action": np.array([1])})
        collector.set_attr("level", 3)
        parts = [collector.collect(steps=20)]
        rows_before = collector.stats()["rows"]
        restart = pytest.warns(rollout.RestartWarning, match="actor 1")
        with restart, in_mid_collection(trap, killer(parts[0], 2)):
            parts += [collector.collect(steps=20) for _ in range(2)]
        killer(parts[-1], 0)()  # this time between calls
        with pytest.warns(rollout.RestartWarning, match="actor 0"):
            parts += [collector.collect(steps=20) for _ in range(2)]
        assert collector.stats()["restarts"] == 2 and collector.get_attr("level") == [3] * 4
        assert collector.stats()["rows"] >= 4 * rows_before

        killer(parts[-1], 0)()
        with pytest.raises(rollout.WorkerDied, match="Giving up after max_restarts=2"):
            for _ in range(2):
                collector.collect(steps=20)
    for data in parts:
        assert data.env_id.tolist() == [0, 1, 2, 3] * 20
    data = rollout.concat(parts)
    assert set(data.action) == set(data.extras["policy_version"]) == {1}
    assert len(set(data.extras["pid"])) == 4
    assert len(set(data.extras["noise"])) == len(data)
    assert_sound(data)


def test_the_actor_of_a_lost_node_moves_to_another(cluster, tmp_path):
    (node,) = cluster.worker_nodes
    with rollout.ray.Collector(Noisy, by_step, actors=2, seed=0, on_failure="restart") as collector:
        workers = [psutil.Process(worker["pid"]) for worker in collector.stats()["workers"]]
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        (env_id,) = (i for i, worker in enumerate(workers) if raylet in worker.parents())
        collector.policy = trap = Trap(tmp_path, env_id)
        first = collector.collect(steps=20)
        cluster.add_node(**NODE)
        kill_node = partial(cluster.remove_node, node, allow_graceful=False)
        with pytest.warns(rollout.RestartWarning), in_mid_collection(trap, kill_node):
            second = collector.collect(steps=20)
        eventually(lambda: workers[env_id].pid not in pool_workers())
    assert second.env_id.tolist() == [0, 1] * 20
    assert not set(first.life[first.env_id == env_id]) & set(second.life)
    assert set(second.extras["policy_version"]) == {1}
    assert_sound(rollout.concat([first, second]))


def test_an_env_error_arrives_as_itself_and_its_rows_can_be_flushed():
    env = partial(Scripted, [{}, {}, {}, {"reward": None}])
    with rollout.ray.Collector(env, by_step, actors=1) as collector:
        with pytest.raises(rollout.EnvError, match="env 0 failed in step") as raised:
            collector.collect(steps=9)
        assert raised.value.env_ids == [0]
        rows = collector.flush()
        assert rows.step.tolist() == [0, 1, 2]
        assert rows.obs.flags.writeable
    with pytest.raises(rollout.EnvError, match="failed in build"):
        rollout.ray.Collector("Missing-v0", by_step, actors=1)


def interrupt_when_sprung(trap, call):
    def interrupt():
        eventually(trap.sprung.exists)
        os.kill(os.getpid(), signal.SIGINT)

    trap.armed.touch()
    with ThreadPoolExecutor() as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        call()


@pytest.mark.parametrize(("lag", "close_first"), [(0, False), (1, True)])
def test_a_policy_that_hangs_loses_no_rows(tmp_path, lag, close_first):
    trap = Trap(tmp_path, env_id=1)
    with rollout.ray.Collector(Noisy, trap, actors=2, lag=lag) as collector:
        workers = {worker["pid"] for worker in collector.stats()["workers"]}
        interrupt_when_sprung(trap, partial(collector.collect, steps=50))
        if close_first:
            collector.close()
        data = collector.flush()
        assert data.step[data.env_id == 1][0] == 0 and (data.env_id == 1).sum() == 4
        assert len(collector.flush()) == 0
    assert_sound(data)
    eventually(lambda: not workers & pool_workers())


def test_a_policy_that_returns_after_all_goes_on_without_a_gap(tmp_path):
    trap = Trap(tmp_path, env_id=0)
    with rollout.ray.Collector(Noisy, trap, actors=1, num_envs=4, num_workers=2) as collector:
        interrupt_when_sprung(trap, partial(collector.collect, steps=50))
        rescued = collector.flush()
        trap.sprung.unlink()
        rest = collector.collect(steps=10)
    assert (rescued.env_id == 0).sum() == 4 and len(rest) == 40
    assert_sound(rollout.concat([rescued, rest]))


def test_stopping_a_run_stores_the_rows_of_an_actor_whose_env_hangs(tmp_path, monkeypatch):
    log = tmp_path / "log"
    document = {
        "env": {"factory": "tests.support.named:Logged", "kwargs": {"log": str(log), "at": 50}},
        "collect": {"total_steps": 1000},
        "output": {"path": str(tmp_path / "data")},
        "cluster": {"actors": 1},
    }

    def interrupt():
        eventually(log.with_suffix(".trouble").exists)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(runner, "FLUSH_SECONDS", 0.2)
    with ThreadPoolExecutor() as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        rollout.run(rollout.Config.from_dict(document))
    assert len(rollout.load(tmp_path / "data")) == log.stat().st_size == 49


def test_an_env_that_is_slow_to_close_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_CLOSE_SECONDS", 0.3)
    monkeypatch.setattr(supervisor, "_LEAVE_SECONDS", 1.5)
    save = Fault(lambda: time.sleep(2.5) or (tmp_path / "saved").touch(), "close")
    rollout.ray.Collector(partial(Tracer, save), by_step, actors=1).close()
    assert (tmp_path / "saved").exists()
