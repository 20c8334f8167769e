"""`on_failure="restart"`, and workers that are recycled for their memory."""

import itertools
import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import rollout
from tests.support import faults
from tests.support.faults import LIFE, STEP, Fault, Host, Leaky, Pair, Tracer, wait_for
from tests.support.helpers import (
    Audit,
    check_rows,
    failure,
    is_running,
    pids,
    policy,
    run,
    two_workers,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::rollout.RestartWarning"),
    pytest.mark.usefixtures("start_method"),
]
restarting = partial(two_workers, on_failure="restart")


@pytest.fixture
def once(tmp_path):
    return partial(Fault, once=tmp_path / "done")


def recurrent(batch):
    """Its state is the life's name and the number of actions taken in it."""
    if batch.state is not None:
        assert (batch.state == np.where(batch.first[:, None], 0, batch.obs[:, :2])).all()
    return rollout.Act(policy(batch), state=batch.obs[:, :2] + [0, 1])


def kill_idle(pool, worker):
    process = psutil.Process(pids(pool)[worker])
    process.kill()
    wait_for(lambda: not is_running(process))


@pytest.fixture(scope="module")
def undisturbed():
    with two_workers(None, num_workers=0) as pool:
        return rollout.Collector(pool, policy).collect(steps=20)


@pytest.mark.parametrize(
    ("what", "options"),
    [
        (faults.segfault, {}),
        (faults.boom, {}),
        (faults.boom, {"num_workers": 0}),
        (faults.quiet_exit, {"ordered": True}),
        (faults.hang_in_c, {"step_timeout": 1}),
    ],
)
def test_collect_gives_all_its_steps_and_truncates_cut_lives(what, options, once, undisturbed):
    with restarting(once(what, nth=8), **options) as pool:
        with pytest.warns(rollout.RestartWarning, match="restart 1 of at most 10.*env 3"):
            data = rollout.Collector(pool, recurrent).collect(steps=20)
        stats = pool.stats()
    assert stats["restarts"] == stats["workers"][-1]["restarts"] == 1
    check_rows(data)
    assert (data.env_id.reshape(20, 4) == range(4)).all()
    assert (range(20) == data.t.reshape(20, 4).T).all()
    own = data[data.env_id == 3]
    assert own.step.tolist() == [0, 1, 2, 3, 4, 0, 1, *np.arange(13) % 5]
    assert np.flatnonzero(own.truncated).tolist() == [6]
    assert len(set(own.obs[:, LIFE])) == 5  # a fresh seed
    assert (data.episodes.lengths == 5).all()
    assert set(np.flatnonzero(data.truncated)) <= set(data.bootstrap_rows)
    assert (data.bootstrap.obs == data.next_obs[data.bootstrap_rows]).all()
    assert (data.bootstrap.state == data.bootstrap.obs[:, :2]).all()
    spared = ~np.isin(data.env_id, stats["workers"][-1]["env_ids"])
    for column in ("obs", "life", "terminated", "truncated"):
        assert (getattr(data, column)[spared] == getattr(undisturbed, column)[spared]).all()


@pytest.mark.parametrize("what", [faults.boom, faults.sigkill])
@pytest.mark.parametrize(("kind", "num_envs"), [(Pair, 4), (Host, 8)])
def test_agents_and_hosted_envs_restart_too(kind, num_envs, what, once):
    with restarting(once(what, nth=8), kind) as pool:
        data = rollout.Collector(pool, recurrent).collect(steps=20)
        assert (pool.num_envs, pool.stats()["restarts"]) == (num_envs, 1)
    check_rows(data)
    assert (range(20) == data.t.reshape(20, 8).T).all()
    assert data.truncated.reshape(20, 8)[6, 6:].all()
    assert not data.truncated.reshape(20, 8)[:, :4].any()
    assert (data.bootstrap.state == data.bootstrap.obs[:, :2]).all()


def test_roles_survive_a_restart(once):
    roles = {"roles": lambda env_id, agent: agent}
    with restarting(once(faults.sigkill, nth=8), Pair, **roles) as pool:
        result = rollout.Collector(pool, {"left": policy, "right": policy}).collect(steps=20)
    for agent, role in enumerate(["left", "right"]):
        check_rows(result[role])
        assert result[role].agent.tolist() == [agent] * 80
        assert result[role].truncated.reshape(20, 4)[6, 3]


def test_the_final_step_before_a_failed_autoreset_is_kept(once):
    with restarting(once(faults.boom, "reset", 2)) as pool:
        data = rollout.Collector(pool, policy).collect(steps=10)
    check_rows(data)
    own = data[data.env_id == 3]
    assert np.flatnonzero(own.terminated).tolist() == [4, 9]
    assert not own.truncated.any()


def test_a_worker_that_dies_between_calls_starts_new_lives():
    with restarting(None) as pool:
        collector = rollout.Collector(pool, recurrent)
        first = collector.collect(steps=3)
        kill_idle(pool, 1)
        second = collector.collect(steps=3)
        kill_idle(pool, 0)
        third = collector.collect(total=5000)
    check_rows(rollout.concat([first, second]))
    assert second.step[:4].tolist() == [3, 3, 0, 0]
    assert len(third) >= 5000
    check_rows(third)


def test_evaluate_counts_only_whole_episodes(once):
    with restarting(once(faults.segfault, nth=8)) as pool:
        episodes = rollout.Collector(pool, policy).evaluate(episodes=12)
        assert pool.stats()["restarts"] == 1
    assert np.bincount(episodes.env_id).tolist() == [3] * 4
    assert episodes.lengths.tolist() == [5] * 12


def test_lock_step_batches_keep_every_env(once):
    with restarting(once(faults.sigkill, nth=8)) as pool:
        audit = Audit()
        for _ in range(20):
            batch = audit.add(pool.recv(wait_all=True))
            assert batch.env_id.tolist() == [0, 1, 2, 3]
            pool.send(policy(batch))
    assert sorted(audit.cut) == [2, 3]


def test_without_autoreset_a_finished_env_still_waits_for_its_reset():
    factories = [partial(Tracer, length=1), Tracer]
    with rollout.Pool(factories, num_workers=1, autoreset=False, on_failure="restart") as pool:
        run(pool, 1)
        assert pool.recv(wait_all=True).env_id.tolist() == [1]
        kill_idle(pool, 0)
        pool.send([0])
        batch = pool.recv(wait_all=True)
        assert (list(batch.cut), batch.env_id.tolist()) == ([(1, 0)], [1])
        assert batch.first.all() and not batch.outcomes
        pool.reset(0)
        batch = pool.recv(wait_all=True)
        assert (list(batch.cut), batch.env_id.tolist(), batch.obs[0, STEP]) == ([], [0], 0)


def test_set_attr_is_set_again_before_the_first_reset():
    with rollout.Pool(Tracer, 2, num_workers=1, on_failure="restart") as pool:
        pool.set_attr("level", 1)
        pool.set_attr("level", 2, env_ids=1)
        with pytest.raises(rollout.EnvError):
            pool.set_attr("no.such.path", 3)
        kill_idle(pool, 0)
        assert pool.recv(wait_all=True).infos.column("level").tolist() == [1, 2]


def test_a_call_that_the_dead_worker_never_began_goes_to_its_replacement(once):
    factory = partial(Tracer, once(faults.segfault))
    with rollout.Pool(factory, 1, on_failure="restart") as pool:
        run(pool, 1)
        pending = pool.apply(lambda env: os.getpid(), wait=False)
        assert pending.result() == pids(pool)
        kill_idle(pool, 0)
        pool.set_attr("level", 4)
        assert pool.get_attr("level") == [4]
        assert pool.stats()["restarts"] == 2


def test_a_call_that_kills_its_worker_raises_and_is_not_tried_again():
    with rollout.Pool(Tracer, 1, on_failure="restart") as pool:
        deadly = pool.apply(lambda env: faults.segfault(), wait=False)
        assert pool.get_attr("level") == [0]
        with pytest.raises(rollout.WorkerDied, match="in call of env 0"):
            deadly.result()
        run(pool, 3)
        assert pool.stats()["restarts"] == 1


def test_restarts_are_capped():
    factory = partial(Tracer, Fault(faults.boom, nth=3))
    with rollout.Pool(factory, 1, on_failure="restart", max_restarts=2) as pool:
        collector = rollout.Collector(pool, policy)
        with pytest.warns(rollout.RestartWarning) as warned:
            error = failure(rollout.EnvError, collector.collect, steps=100)
        assert str(error).startswith("Giving up after max_restarts=2: env 0 failed in step")
        assert len(warned) == 2
        assert collector.flush().step.tolist() == [0, 1] * 3


def test_a_replacement_that_fails_to_build_is_replaced_in_turn(tmp_path):
    def flaky():
        launches = len(list(tmp_path.iterdir()))
        (tmp_path / str(launches)).touch()
        return Tracer([Fault(faults.sigkill, nth=3), Fault(faults.boom, "build"), None][launches])

    with rollout.Pool([Tracer, flaky, Tracer], num_workers=1, on_failure="restart") as pool:
        data = rollout.Collector(pool, policy).collect(steps=10)
        assert pool.stats()["restarts"] == 2
    check_rows(data)
    assert len(data) == 30


def test_a_replacement_with_other_spaces_is_an_error(tmp_path):
    def fickle():
        env = Tracer(Fault(faults.sigkill))
        if (tmp_path / "built").exists():
            env.action_space = type(env.action_space)(2)
        (tmp_path / "built").touch()
        return env

    with rollout.Pool(fickle, 1, on_failure="restart") as pool:
        failure(rollout.EnvError, run, pool, match="action spaces differ")


def test_a_failed_worker_closes_its_envs(tmp_path, once):
    make = partial(Tracer, log=tmp_path / "log")
    factories = [make, partial(make, once(faults.boom))]
    with rollout.Pool(factories, num_workers=1, on_failure="restart") as pool:
        run(pool, 3)
        assert len((tmp_path / "log").read_text().splitlines()) == 2


def test_a_worker_that_dies_as_it_is_removed_is_gone():
    with restarting(None) as pool:
        audit = Audit()
        batch = audit.add(pool.recv(wait_all=True))
        os.kill(pids(pool)[1], signal.SIGKILL)
        pool.send(policy(batch))
        assert pool.remove_workers(1) == [2, 3]
        audit.settle(pool)
    assert sorted(audit.cut) == [2, 3]


@pytest.fixture
def bounded(start_method):
    """Makes pools whose one worker has 30 MB to spare."""
    with rollout.Pool(Tracer, 1) as pool:
        bound = pool.stats()["workers"][0]["memory_bytes"] + 30 * 2**20
    return partial(rollout.Pool, num_workers=1, max_worker_memory=bound)


def test_a_leaking_worker_is_replaced_at_episode_ends(bounded, tmp_path):
    leaky = partial(Leaky, delay=0.002, log=tmp_path / "log")
    with bounded([leaky, partial(leaky, length=7)]) as pool:
        collector, parts = rollout.Collector(pool, recurrent, info_keys=["level"]), []
        while pool.stats()["recycles"] < 3:
            pool.set_attr("level", len(parts))
            parts.append(collector.collect(steps=4))
            assert parts[-1].infos["level"].tolist() == [len(parts) - 1] * 8
        assert pool.stats()["restarts"] == 0
        assert len((tmp_path / "log").read_text().splitlines()) >= 4
    data = rollout.concat(parts)
    check_rows(data)
    assert not data.truncated.any()
    assert (data.step[::2] == data.t[::2] % 5).all()
    assert (data.step[1::2] == data.t[1::2] % 7).all()


def test_set_attr_follows_an_env_that_moves_while_it_is_awaited(bounded):
    with bounded(partial(Leaky, length=1, delay=0.01), 1) as pool:
        for level in itertools.count():
            pool.send(policy(pool.recv()))
            pool.set_attr("level", level)
            assert pool.get_attr("level") == [level]
            if pool.stats()["recycles"] == 2:
                break


def test_without_autoreset_envs_move_at_their_next_reset(bounded):
    with bounded(partial(Leaky, delay=0.002), 1, autoreset=False) as pool:
        audit, (first,) = Audit(), pool.apply(lambda env: os.getpid())
        while pool.apply(lambda env: os.getpid()) == [first]:
            batch = audit.add(pool.recv())
            pool.send(policy(batch)) if len(batch) else pool.reset()
        assert audit.add(pool.recv()).first.all()
    assert not audit.cut


def test_a_leaking_host_is_replaced_at_once(bounded):
    with bounded(partial(Host, kind=partial(Leaky, delay=0.002)), 1) as pool:
        collector, parts = rollout.Collector(pool, policy), []
        while pool.stats()["recycles"] < 2:
            parts.append(collector.collect(steps=10))
    assert all(len(part) == 20 for part in parts)
    check_rows(rollout.concat(parts))
