"""Wrong calls, which raise at once and leave the pool usable."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rollout
from rollout import UsageError
from tests.support import faults
from tests.support.faults import Fault, Tracer, other_space, wait_for
from tests.support.helpers import Audit, check_rows, failure, policy, run

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.fixture(scope="module")
def shared():
    with rollout.Pool(Tracer, 4, num_workers=2) as pool:
        audit = Audit()
        with pytest.raises(UsageError):
            pool.send([0] * 4)  # before the first recv
        audit.add(pool.recv(wait_all=True))
        yield pool, audit


WHILE_WAITING = {
    "recv with nothing in flight": (UsageError, lambda pool: pool.recv()),
    "too few actions": (ValueError, lambda pool: pool.send([0] * 3)),
    "too many actions": (ValueError, lambda pool: pool.send([0] * 5)),
    "no actions": (ValueError, lambda pool: pool.send(None)),
    "a bad action for the last env": (ValueError, lambda pool: pool.send([0, 0, 0, 7])),
    "an unknown id": (UsageError, lambda pool: pool.send([0, 0], [0, 4])),
    "a negative id": (UsageError, lambda pool: pool.send([0], [-1])),
    "a repeated id": (UsageError, lambda pool: pool.send([0, 0], [1, 1])),
    "a fractional id": (TypeError, lambda pool: pool.send([0], [0.5])),
    "a mask for ids": (TypeError, lambda pool: pool.send([0], [True, False, False, False])),
    "reset of an unknown id": (UsageError, lambda pool: pool.reset([0, 9])),
    "too few seeds": (ValueError, lambda pool: pool.reset(seed=[1])),
    "options that cannot travel": (
        ValueError,
        lambda pool: pool.reset(options=[{}, {}, {}, {"lock": threading.Lock()}]),
    ),
    "apply to an unknown id": (UsageError, lambda pool: pool.apply(id, [0, 9])),
    "apply of no function": (TypeError, lambda pool: pool.apply(3)),
    "a value that cannot travel": (TypeError, lambda pool: pool.set_attr("x", threading.Lock())),
    "removing too many": (ValueError, lambda pool: pool.remove_workers(3)),
    "adding none": (ValueError, lambda pool: pool.add_workers(0)),
}
IN_FLIGHT = {
    "send twice": (UsageError, lambda pool: pool.send([0] * 4)),
    "send twice by id": (UsageError, lambda pool: pool.send([0], [2])),
    "a negative timeout": (ValueError, lambda pool: pool.recv(-1.0)),
    "a timeout of NaN": (ValueError, lambda pool: pool.recv(float("nan"))),
}


@pytest.mark.parametrize("name", [*WHILE_WAITING, *IN_FLIGHT])
def test_misuse_sends_nothing(shared, name):
    pool, audit = shared
    kind, misuse = (WHILE_WAITING | IN_FLIGHT)[name]
    batch = pool.waiting()
    if name in WHILE_WAITING:
        failure(kind, misuse, pool)
        assert pool.in_flight == 0
    pool.send(policy(batch))
    if name in IN_FLIGHT:
        failure(kind, misuse, pool)
    assert len(audit.add(pool.recv(wait_all=True)).outcomes) == 4
    audit.settle(pool)


def test_use_after_close_is_an_error():
    with rollout.Pool(Tracer, 1) as pool:
        collector = rollout.Collector(pool, policy)
        pending = pool.apply(lambda env: env.steps, wait=False)
    calls = pool.recv, pool.reset, pool.render, pool.waiting, partial(pool.send, [0])
    for call in (*calls, partial(pool.add_workers, 1), partial(collector.collect, steps=1)):
        failure(UsageError, call, match="closed")
    assert pending.result() == [0]
    pool.close()


def test_a_second_thread_is_refused_while_the_first_is_inside(tmp_path):
    gate, entered = tmp_path / "gate", threading.Event()

    def announcing(batch):
        entered.set()
        return policy(batch)

    factory = partial(Tracer, Fault(partial(wait_for, gate.exists)))
    with rollout.Pool(factory, 1) as pool, ThreadPoolExecutor(1) as thread:
        collector = rollout.Collector(pool, announcing)
        collecting = thread.submit(collector.collect, steps=8)
        entered.wait()
        calls = pool.recv, pool.reset, pool.render, pool.close, collector.flush
        try:
            for call in (*calls, partial(pool.send, [0]), partial(collector.collect, steps=1)):
                failure(UsageError, call, match="another thread")
        finally:
            gate.touch()
        data = rollout.concat([collecting.result(), collector.collect(steps=8)])  # in turns is fine
    check_rows(data)
    assert len(data) == 16


def test_a_pool_outlives_the_thread_that_built_it():
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(rollout.Pool, partial(Tracer, delay=0.05), 1).result()
    with pool:
        run(pool, 10)
        assert pool.get_attr("steps") == [10]


def wrapped():
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Tracer(), 99))
    env.unwrapped.lock = threading.Lock()
    return env


def test_attributes_through_two_wrappers():
    with rollout.Pool(wrapped, 2, num_workers=1) as pool:
        pool.set_attr("level", 3)
        assert pool.apply(lambda env: env.unwrapped.level) == pool.get_attr("level") == [3, 3]
        pool.send(policy(pool.recv(wait_all=True)))
        for name, words in (("missing", "AttributeError"), ("lock", "cannot be pickled")):
            error = failure(rollout.EnvError, pool.get_attr, name)
            assert (error.env_ids, error.phase) == ([0, 1], "call")
            assert words in str(error)
        with pytest.raises(rollout.EnvError, match="result from env 0 cannot be unpickled"):
            pool.apply(lambda env: faults.Awkward(1, 2, 3))
        assert pool.recv(wait_all=True).outcomes.infos.column("level").tolist() == [3, 3]


def test_the_error_of_a_call_that_nobody_waits_for_is_raised_once():
    with rollout.Pool(Tracer, 1) as pool:
        kept = pool.apply(lambda env: faults.raise_awkward(), wait=False)
        pool.apply(lambda env: faults.boom(), wait=False)
        failure(rollout.EnvError, run, pool, match="not waited for.*fell over")
        run(pool)
        messages = {str(failure(rollout.EnvError, kept.result)) for _ in range(2)}
        assert len(messages) == 1 and "no key" in messages.pop()


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("side", ["observation", "action"])
def test_envs_that_disagree_about_a_space_are_both_named(side, num_workers):
    odd = partial(other_space, **{f"{side}_space": gym.spaces.Discrete(11)})
    with pytest.raises(rollout.EnvError, match=f"{side} spaces differ.*roles") as caught:
        rollout.Pool([Tracer, odd], num_workers=num_workers, on_failure="restart")
    for words in ("env 0 has", "env 1 has", "Discrete(11)", str(getattr(Tracer, f"{side}_space"))):
        assert words in str(caught.value)


def test_roles_let_spaces_differ():
    odd = partial(other_space, action_space=gym.spaces.Discrete(11))
    with rollout.Pool([Tracer, odd], num_workers=0, roles=lambda env, _: "ab"[env]) as pool:
        assert {role: space.n for role, space in pool.action_space.items()} == {"a": 7, "b": 11}


@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
@pytest.mark.parametrize(
    ("factory", "kind", "on_failure"),
    [
        (partial(Tracer, Fault(faults.boom, "build")), rollout.EnvError, "restart"),
        (partial(Tracer, Fault(faults.segfault, "build")), rollout.WorkerDied, "raise"),
        (partial(other_space, action_space=gym.spaces.Discrete(2)), rollout.EnvError, "raise"),
    ],
)
def test_workers_that_fail_to_be_added_leave_the_pool_as_it_was(factory, kind, on_failure):
    with rollout.Pool(Tracer, 2, num_workers=1, on_failure=on_failure, max_restarts=1) as pool:
        audit = Audit()
        pool.send(policy(audit.add(pool.recv(wait_all=True))))
        failure(kind, pool.add_workers, 2, [Tracer, factory])
        assert (pool.num_workers, pool.env_ids, pool.stats()["restarts"]) == (1, [0, 1], 0)
        assert pool.add_workers(1) == [2]
        for _ in range(10):
            pool.send(policy(audit.add(pool.recv(wait_all=True))))
        audit.settle(pool)


def nested(depth):
    return gym.spaces.Tuple([nested(depth - 1)]) if depth else gym.spaces.Discrete(2)


class TooManyAgents(faults.Pair):
    def reset(self, seed, options):
        return dict.fromkeys(range(2**16 + 1), np.int64([0, 0, 0])), None


class Giant(Tracer):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"untouched": np.empty(2**31, np.uint8)}


class Endless(Tracer):
    observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (), np.uint8), stack=True)

    def reset(self, *, seed=None, options=None):
        return np.empty(2**26 + 1, np.uint8), {}


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (partial(other_space, observation_space=nested(33)), "may nest 32 levels"),
        (TooManyAgents, "65,536 agents, found 65,537"),
        (Giant, "a record may hold 2,147,483,648 bytes"),
        (Endless, "a sequence may hold 67,108,864 items"),
    ],
)
def test_data_past_a_limit_is_refused(factory, words):
    with (
        pytest.raises(rollout.EnvError, match=words),
        rollout.Pool(factory, 1, num_workers=0) as pool,
    ):
        pool.send([0] * len(pool.recv()))
        pool.recv()


def test_roles_past_the_limit_are_refused():
    with pytest.raises(rollout.EnvError, match="1,024 roles"):
        rollout.Pool(Tracer, 1025, num_workers=0, roles=lambda env_id, _: str(env_id))


@pytest.mark.parametrize(
    ("name", "value"), [("num_envs", 2**20 + 1), ("num_envs", 10**12), ("num_workers", 4097)]
)
def test_sizes_past_a_limit_are_refused_before_anything_starts(name, value):
    with pytest.raises(ValueError, match=f"{name} to be at most"):
        rollout.Pool(Tracer, **{name: value})
