import logging
import multiprocessing
import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rollout
from rollout import _tree as tree
from rollout._os import mailbox
from rollout.actors import Collector
from rollout.actors.local import parcels
from rollout.actors.local.parcels import Parcel
from tests.actors.support import Weighted, check_versions, weights_of
from tests.support import games
from tests.support.envs import Counter, Noisy, zeros
from tests.support.faults import Course, Fault, Host, Tracer, boom
from tests.support.helpers import check_rows, output_of, policy
from tests.support.namespaces import with_own_dev_shm

COLUMNS = ("obs", "action", "reward", "terminated", "env_id", "t", "life", "next_row", "next_obs")


def recurrent(batch):
    state = batch.obs["x"] + (0 if batch.state is None else batch.state)
    return rollout.Act(state.argmax(1), {"state": state}, state)


def columns(data):
    episodes = data.episodes
    own = [getattr(data, name) for name in COLUMNS]
    ends = data.bootstrap.obs, data.bootstrap.state, episodes.returns, episodes.row
    return [leaf.tolist() for leaf in tree.leaves((*own, data.extras["state"], *ends))]


@pytest.mark.parametrize(("actors", "lag"), [(1, 1), (3, 0)])
def test_actors_give_what_one_pool_does_and_it_outlasts_them(actors, lag):
    with (
        Collector(Noisy, recurrent, actors=actors, num_envs=6 // actors, lag=lag, seed=7) as ours,
        rollout.Pool(Noisy, 6, num_workers=0, seed=7) as pool,
    ):
        plain = rollout.Collector(pool, recurrent)
        assert (ours.env_ids, ours.observation_space) == (pool.env_ids, pool.observation_space)
        assert ours.evaluate(8, 5).returns.tolist() == plain.evaluate(8, 5).returns.tolist()
        pairs = [(ours.collect(steps=12), plain.collect(steps=12)) for _ in range(3)]
        assert ours.stats().keys() == pool.stats().keys()
    for found, expected in pairs:
        assert columns(found) == columns(expected)
        assert all(a.flags.writeable for a in tree.leaves((found.obs, found.reward, found.extras)))


def test_each_row_has_the_whole_weights_of_its_version_and_noise_of_its_own():
    with Collector(Tracer, Weighted(), actors=2, num_envs=2, num_workers=1, lag=2) as collector:
        parts = []
        for call in range(8):
            parts.append(collector.collect(steps=4))
            assert set(parts[-1].extras["policy_version"]) == {max(call - 2, 0)}
            weights = weights_of(call + 1, 100_000)
            assert collector.set_weights(weights) == call + 1
            weights["second"][:] = -1  # they have been sent
        with pytest.raises(rollout.UsageError, match=r"flush\(\) them first"):
            collector.collect(steps=5)
    data = rollout.concat([*parts, collector.flush()])
    check_versions(data)
    check_rows(data)
    assert len({*data.extras["own"], *data.extras["global"]}) == 2 * len(data)
    assert len(collector.flush()) == 0
    with pytest.raises(rollout.UsageError, match="closed"):
        collector.set_weights(weights)


def test_a_seeded_run_repeats():
    def noise():
        with Collector(Tracer, Weighted(), actors=2, num_workers=0, seed=3) as collector:
            extras = collector.collect(steps=3).extras
        return [*extras["own"], *extras["global"]]

    assert noise() == noise()


def test_roles_are_merged_and_updated_one_by_one():
    policies = {"first": Weighted(), "rest": Weighted()}
    roles = {"roles": lambda env_id, _: "rest" if env_id else "first", "num_envs": 2}
    with Collector(Tracer, policies, actors=2, num_workers=0, **roles) as collector:
        collector.set_weights({"first": weights_of(5)})
        collector.collect(steps=1)
        collector.set_weights({"rest": weights_of(6)})
        data = collector.collect(steps=2)
    assert data["first"].extras["lowest"].tolist() == [5, 5]
    assert data["rest"].extras["lowest"].tolist() == [6] * 6
    assert {role: len(part) for role, part in collector.flush().items()} == {"first": 0, "rest": 0}


def test_envs_can_be_reached_while_the_actors_collect():
    env = partial(Course, delay=0.001)
    keywords = {"num_envs": 2, "num_workers": 1, "info_keys": ["level"]}
    with Collector(env, policy, actors=2, **keywords) as collector:

        def heed():
            if collector.stats()["rows"] > 8:
                raise KeyboardInterrupt

        collector.heed = heed
        with pytest.raises(KeyboardInterrupt):
            collector.collect(steps=10**9)  # which the actors go on with
        collector.heed = lambda: None
        collector.set_attr("level", 4, [3, 0])
        assert collector.call("advance", by=2) == [None] * 4
        assert collector.get_attr("bonus", [3, 1, 2, 0]) == [6, 2, 2, 6]
        pending = collector.apply([lambda env: 1, lambda env: 2], [2, 1], wait=False)
        assert pending.result() == [1, 2]
        with pytest.raises(rollout.EnvError, match="no_such") as raised:
            collector.call("no_such")
        assert raised.value.env_ids == [0, 1, 2, 3]
        assert isinstance(raised.value.__cause__, AttributeError)
        with pytest.raises(rollout.UsageError, match="no env 4"):
            collector.get_attr("level", [0, 4])
        collector.apply(lambda env: boom(), 0, wait=False)
        with pytest.raises(rollout.EnvError, match="not waited for"):
            for _ in range(2):
                collector.get_attr("level")
        steps = np.array(collector.get_attr("steps"))
        while (collector.get_attr("steps") < steps + 3).any():
            pass
        data = collector.flush()
        assert np.bincount(data.env_id).tolist() == collector.get_attr("steps")
    check_rows(data)
    assert [data.infos["level"][data.env_id == i][-1] for i in range(4)] == [4, 0, 0, 4]


def test_close_lets_calls_run_that_nobody_has_waited_for(tmp_path):
    with Collector(Tracer, policy, num_envs=1) as collector:
        for name in "abc":
            collector.apply(lambda env, path=tmp_path / name: path.touch(), wait=False)
    assert len(list(tmp_path.iterdir())) == 3


def test_turn_based_games_and_global_states_are_merged():
    options = {"num_workers": 0, "global_state": True, "seed": 0}
    with (
        Collector(games.Scramble, games.policy, actors=2, num_envs=2, **options) as ours,
        rollout.Pool(games.Scramble, 4, **options) as pool,
    ):
        plain = rollout.Collector(pool, games.policy)
        for _ in range(3):
            found, expected = ours.collect(steps=7), plain.collect(steps=7)
            for name in (*COLUMNS, "global_state", "next_global_state"):
                np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def test_hosts_get_ids_of_their_own():
    with Collector(partial(Host, size=3), policy, actors=2, num_envs=1, seed=1) as collector:
        data = collector.collect(steps=9)
        assert len(collector.apply(lambda env: 0)) == 6
    assert data.env_id.tolist() == list(range(6)) * 9
    check_rows(data)


def test_a_resumed_run_has_its_version_and_settings_and_repeats_nothing():
    def start(actors):
        collector = Collector(Course, Weighted(), actors=actors, num_envs=4 // actors, seed=0)
        collector.call("advance", keep=True)
        return collector

    with start(2) as collector:
        collector.set_attr("level", 2, [1, 2])
        collector.call("advance", keep=True)
        collector.set_weights(weights_of(1))
        parts = [collector.collect(steps=6)]
        bonuses = collector.get_attr("bonus")
    for actors in (1, 2):
        state = pickle.loads(pickle.dumps(collector.state_dict()))
        with start(actors) as collector:
            collector.load_state_dict(state)
            assert collector.version == 1 and collector.get_attr("bonus") == bonuses
            assert collector.stats()["rows"] == state["counters"]["rows"] > 0
            parts.append(collector.collect(steps=6))
            with pytest.raises(ValueError, match="state of 4 envs, found 5"):
                collector.load_state_dict(state | {"num_envs": 5})
            with pytest.raises(ValueError, match="found the keys"):
                collector.load_state_dict({"weight": 1})
    data = rollout.concat(parts)
    check_rows(data)
    assert set(data.extras["policy_version"]) == {1}
    assert len(set(data.extras["own"])) == len(data)


def test_weights_that_are_loaded_after_the_actors_have_started_reach_them():
    class Constant:
        action = 0

        def __call__(self, batch):
            return np.full(len(batch), self.action)

    with Collector("CartPole-v1", agent := Constant(), num_workers=0) as collector:
        agent.action = 1
        collector.load_state_dict(collector.state_dict() | {"policy_version": 7})
        data = collector.collect(steps=2)
    assert data.action.tolist() == [1, 1]
    assert data.extras["policy_version"].tolist() == [7, 7]


@pytest.mark.parametrize("saved", [0, 1])
@pytest.mark.parametrize("later", ["weights", "unused weights", "policy"])
def test_going_back_to_a_checkpoint_replaces_later_weights(saved, later):
    with Collector(Course, Weighted(), actors=2, num_workers=0) as collector:
        if saved:
            collector.set_weights(weights_of(saved))
        state = collector.state_dict()
        if later == "policy":
            collector.policy.set_weights(weights_of(5))
            collector.policy = collector.policy
        else:
            collector.set_weights(weights_of(5))
        if later != "unused weights":
            collector.collect(steps=2)
        collector.policy.set_weights(weights_of(saved))
        collector.load_state_dict(state)
        parts = [collector.collect(steps=2)]
        collector.set_weights(weights_of(saved + 1))
        parts.append(collector.collect(steps=2))
    for version, data in enumerate(parts, saved):
        check_versions(data)
        assert set(data.extras["policy_version"]) == {version}


def test_episodes_under_way_go_on_in_other_actors():
    def opened(seed, actors=2):
        sizes = {"actors": actors, "num_envs": 4 // actors, "num_workers": 0}
        return Collector("CartPole-v1", lambda batch: batch.step % 2, seed=seed, **sizes)

    with opened(0) as first, opened(1) as second, opened(1, actors=1) as other:
        before = first.collect(steps=5)
        second.load_state_dict(state := first.state_dict(envs=True))
        whole, resumed = (rollout.concat([before, c.collect(steps=50)]) for c in (first, second))
        with pytest.raises(ValueError, match="the 2 actors whose envs were saved, found 1"):
            other.load_state_dict(state)
    for name in ("obs", "life", "next_row"):
        np.testing.assert_array_equal(getattr(resumed, name), getattr(whole, name))


def test_what_the_script_has_set_up_reaches_the_envs(start_method, monkeypatch, caplog):
    def chatty():
        logging.getLogger("simulator").info("built with %s", Counter.marker)
        return Counter()

    monkeypatch.setattr(Counter, "marker", 7, raising=False)
    spec = gym.envs.registration.EnvSpec("Chatty-v0", chatty)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    caplog.set_level(logging.INFO, "simulator")
    with Collector("Chatty-v0", zeros, num_envs=1) as collector:
        assert len(collector.collect(steps=3)) == 3
    assert caplog.messages == ["built with 7"]


def test_a_spawned_worker_gets_the_values_of_a_module_that_only_it_imports(monkeypatch):
    def make():
        from tests.support.faults import Tracer

        return Tracer()

    monkeypatch.setattr(Tracer, "level", 7)
    with Collector(make, lambda batch: batch.step, num_envs=1, start_method="spawn") as collector:
        assert collector.get_attr("level") == [7]


def test_envs_of_forked_actors_can_use_the_script_s_pipe():
    ours, theirs = multiprocessing.Pipe()
    env = partial(Tracer, Fault(partial(theirs.send, "hi")))
    with ours, theirs, Collector(env, policy, num_envs=1, start_method="fork") as collector:
        collector.collect(steps=1)
        assert ours.poll(30) and ours.recv() == "hi"


def test_large_rollouts_cross_without_dev_shm():
    source = """
        import gymnasium, numpy as np, rollout.actors
        from tests.support.envs import Echo

        env = lambda: Echo(gymnasium.spaces.Box(0, 255, (1 << 17,), np.uint8))
        with rollout.actors.Collector(env, lambda batch: batch.obs + 1, num_envs=2, lag=1) as c:
            data = c.collect(steps=16)
        before = data.obs + 1
        data.obs[:] = 0
        print((data.next_obs == before).all())
    """
    assert output_of(source, prefix=with_own_dev_shm([], "size=4k")) == "True\n"


def test_arrays_stay_out_of_messages_and_a_full_mailbox_loses_none():
    one, other = mailbox.Mailbox.pair()
    many = [Parcel.of(number, shared=True) for number in range(260)]
    parcels.send(one, 0, (np.arange(10), many))
    for number in range(1, 40):
        parcels.send(one, number, bytes(30_000))
    received = []
    while len(received) < 40:
        mailbox.wait([one, other], 1)
        received += iter(partial(parcels.receive, other), None)
    assert [number for number, _ in received] == list(range(40))
    assert isinstance(received[0][1].content, mailbox.SharedBytes)
    array, found = received[0][1].unpack()
    assert array.tolist() == list(range(10)) and [p.unpack() for p in found] == list(range(260))
    one.close()
    assert other.receive() is None and other.ended
    other.close()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"actors": 0}, ValueError, "actors to be at least 1"),
        ({"lag": -1}, ValueError, "lag to be at least 0"),
        ({"seed": [1]}, TypeError, "seed to be an integer"),
        ({"start_method": "thread"}, ValueError, "'auto', 'fork' or 'spawn'"),
        ({"num_env": 2}, TypeError, "num_env"),
        ({"first_env_id": 2}, TypeError, "each actor gets its own"),
        ({"num_envs": 0}, ValueError, "num_envs to be at least 1"),
        ({"probe": threading.Lock(), "start_method": "spawn"}, TypeError, "cannot be pickled"),
    ],
)
def test_bad_arguments_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        Collector(Counter, zeros, **keywords)
