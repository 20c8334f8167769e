"""A curriculum outlasts restarts and recycling, and reaches envs that join."""

import os
import signal
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from tests.support.faults import Course, Leaky, Tracer
from tests.support.helpers import failure, pids, policy

pytestmark = pytest.mark.usefixtures("start_method")


def restart(pool, worker):
    restarts = pool.stats()["restarts"]
    os.kill(pids(pool)[worker], signal.SIGKILL)
    while pool.stats()["restarts"] == restarts:
        rollout.Collector(pool, policy).collect(steps=1)


ORDERS = st.tuples(st.sampled_from(["set", "call", "apply"]), st.booleans(), st.integers(1, 5))


@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
@settings(max_examples=6)
@given(st.lists(ORDERS | st.sampled_from(["add", "restart"]), min_size=4, max_size=9))
def test_envs_are_as_if_they_had_been_there_from_the_start(orders):
    oracles = {"new": Course(), 0: Course()}
    with rollout.Pool(Course, 1, on_failure="restart") as pool:
        pool.add_workers(1)
        oracles[1] = Course()
        for order in [*orders, "add", "restart"]:
            if order == "add":
                (env_id,) = pool.add_workers(1)
                oracles[env_id] = Course()
                vars(oracles[env_id]).update(vars(oracles["new"]))
            elif order == "restart":
                restart(pool, 0)
            else:
                kind, to_all, number = order
                ids = None if to_all else [0]
                if kind == "set":
                    pool.set_attr("level", number, ids)
                elif kind == "call":
                    pool.call("advance", by=number, env_ids=ids, keep=True)
                else:
                    pool.apply(partial(Course.advance, by=number), ids, wait=False, keep=True)
                for oracle in oracles.values() if to_all else [oracles[0]]:
                    setattr(oracle, "level", number) if kind == "set" else oracle.advance(number)
        expected = [(oracles[env_id].level, oracles[env_id].bonus) for env_id in pool.env_ids]
        assert pool.apply(lambda env: (env.level, env.bonus)) == expected


def test_an_added_env_has_the_level_at_its_first_reset_and_no_call_that_failed():
    with rollout.Pool(Course, 1) as pool:
        pool.set_attr("level", 4)
        failure(rollout.EnvError, pool.call, "advance", "text", keep=True)
        pool.add_workers(1, Tracer)
        assert pool.recv(wait_all=True).infos.column("level").tolist() == [4, 4]


def test_a_restart_names_the_calls_that_it_drops():
    def harder(env):
        env.level += 1

    with rollout.Pool(Course, 1, on_failure="restart") as pool:
        pool.call("advance")
        pool.apply(harder)
        pool.call("close", keep=True)
        pool.get_attr("level")
        with pytest.warns(rollout.RestartWarning) as warned:
            restart(pool, 0)
            restart(pool, 0)
    first, second = (str(each.message) for each in warned)
    assert f"changed: call('advance'), apply(harder at {__file__}:" in first
    assert "close" not in first and "get_attr" not in first
    assert "keep=True" not in second


def test_so_does_a_recycle():
    with rollout.Pool(Tracer, 1) as pool:
        bound = pool.stats()["workers"][0]["memory_bytes"] + 30 * 2**20
    with rollout.Pool(partial(Leaky, delay=0.002), 1, max_worker_memory=bound) as pool:
        pool.call("close")
        with pytest.warns(rollout.RestartWarning, match=r"for its memory.*call\('close'\)"):
            while not pool.stats()["recycles"]:
                rollout.Collector(pool, policy).collect(steps=5)
