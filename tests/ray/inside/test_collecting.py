import os
import re
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import rollout
import rollout.ray
from rollout import _tree as tree
from rollout.torch import Policy
from tests.ray.inside.support import (
    EPISODE_COLUMNS,
    Constant,
    assert_same,
    assert_sound,
    by_step,
    eventually,
    recurrent,
)
from tests.support.envs import Counter, Noisy

pytestmark = pytest.mark.usefixtures("cluster")


def test_two_nodes_give_what_one_pool_does(monkeypatch):
    monkeypatch.setitem(gym.registry, "Noisy-v0", gym.envs.registration.EnvSpec("Noisy-v0", Noisy))
    with (
        rollout.ray.Collector("Noisy-v0", recurrent, actors=2, num_envs=3, seed=7) as remote,
        rollout.Pool("Noisy-v0", 6, num_workers=1, seed=7) as pool,
    ):
        local = rollout.Collector(pool, recurrent)
        assert (remote.num_envs, remote.observation_space) == (6, pool.observation_space)
        for episodes, seed in ((8, None), (2, 5), (13, [3, 1, 4, 1, 5, 9])):
            found, expected = remote.evaluate(episodes, seed), local.evaluate(episodes, seed)
            assert_same(found, expected, EPISODE_COLUMNS)
            found, expected = remote.collect(steps=20), local.collect(steps=20)
            assert_same(found, expected)
            np.testing.assert_array_equal(found.extras["state"], expected.extras["state"])
            np.testing.assert_array_equal(found.bootstrap.state, expected.bootstrap.state)
        stats = remote.stats()
        assert stats.keys() == pool.stats().keys()
        assert [worker["env_ids"] for worker in stats["workers"]] == [[0, 1, 2], [3, 4, 5]]
        assert len(remote.collect(total=51)) >= 51
    assert len(set(found.extras["node"])) == 2
    arrays = tree.leaves((found.obs, found.reward, found.extras, found.episodes.returns))
    assert all(array.flags.writeable for array in (*arrays, *found.extras["uneven"]))


def test_the_code_in_the_manual_runs(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "cluster.md").read_text()
    local, remote = re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.S | re.M)
    code = local.partition("with rollout.actors")[0] + remote
    names = {"__name__": "__main__"}
    exec(code, names)
    assert set(names["data"].extras["policy_version"]) == {9}


def test_each_row_names_the_policy_that_chose_it():
    with rollout.ray.Collector(Noisy, Constant(0), actors=2, num_envs=2, seed=0) as collector:
        parts = [collector.collect(steps=5)]
        weights = {"action": np.array([1])}
        assert collector.set_weights(weights) == 1
        weights["action"][0] = 0  # they have been sent
        parts.append(collector.collect(steps=5))
        collector.policy = Constant(2)
        parts.append(collector.collect(steps=5))
        for version, data in enumerate(parts):
            assert data.extras["policy_version"].tolist() == data.action.tolist() == [version] * 20
        data = rollout.concat(parts)
        assert_sound(data)
        assert len(set(data.extras["noise"])) == len(data)  # the actors' generators differ

        collector.policy = lambda batch: 1 // 0
        with pytest.raises(ZeroDivisionError) as raised:
            collector.collect(steps=5)
        assert "in <lambda>" in str(raised.value.__cause__)
        with pytest.raises(TypeError, match="method set_weights"):
            collector.set_weights(weights)
        with pytest.raises(TypeError, match="function of a batch"):
            collector.policy = {"a": by_step}
    with pytest.raises(rollout.UsageError, match="closed"):
        collector.collect(steps=1)


class Exploring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.script(torch.nn.Linear(1, 2))
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, obs, state=None):
        rows = len(obs)
        noise = {
            "numpy": self.numpy.random(rows),
            "torch": torch.rand(rows, dtype=torch.float64, generator=self.torch),
            "global": torch.rand(rows, dtype=torch.float64),
        }
        state = torch.zeros(rows) if state is None else state
        return rollout.Act(self.scripted(obs).argmax(1), {**noise, "state": state}, state + 1)


def test_a_gpu_policy_travels_and_each_copy_has_its_own_noise(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    policy = Policy(Exploring())
    policy.module.unused = torch.nn.Linear(1, 1)
    with rollout.ray.Collector(
        partial(Counter, 99), policy, actors=2, num_workers=0, seed=0
    ) as collector:
        parts = [collector.collect(steps=2)]
        collector.set_weights(policy.get_weights())
        parts.append(collector.collect(steps=2))
        for assigned in (policy, Policy(policy.module)):
            collector.policy = assigned
            parts.append(collector.collect(steps=2))
    data = rollout.concat(parts)
    assert data.extras["state"].tolist() == np.repeat([0, 1, 2, 3, 4, 5, 0, 1], 2).tolist()
    assert data.action.tolist() == policy.module.scripted(torch.tensor(data.obs)).argmax(1).tolist()
    for name in ("numpy", "torch", "global"):
        assert len(set(data.extras[name])) == len(data)


def test_only_a_role_with_a_new_policy_loses_its_state():
    def counting(width):
        def policy(batch):
            state = np.zeros((len(batch), width)) if batch.state is None else batch.state
            return rollout.Act(batch.step % 2, {"count": state[:, 0]}, state + 1)

        return policy

    policies = {"first": counting(1), "rest": counting(1)}
    pool = {"roles": lambda env_id, _: "rest" if env_id else "first", "num_envs": 2}
    with rollout.ray.Collector(partial(Counter, 99), policies, actors=1, **pool) as collector:
        collector.collect(steps=2)
        policies["rest"] = counting(3)
        collector.policy = policies
        collector.policy = policies  # before the actor has seen the change
        data = collector.collect(steps=2)
    assert data["first"].extras["count"].tolist() == [2, 3]
    assert data["rest"].extras["count"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpus": 1}, "s: it needs 1 GPU on one node, and no node has more than 0$"),
        ({"resources": {"simulator": 2}}, "s: it needs 2 of 'simulator' on one node"),
        ({"memory": 2**50}, r"s: it needs [\d,]+ bytes of memory on one node"),
    ],
)
def test_a_placement_error_names_what_is_short(options, message):
    with pytest.raises(rollout.WorkerDied, match=message):
        rollout.ray.Collector(
            Counter, by_step, actors=1, actor_options=options, placement_timeout=0.3
        )


def test_without_a_placement_timeout_an_actor_waits_for_room():
    with rollout.ray.Collector(Counter, by_step, actors=2, num_workers=0) as first:
        eventually(lambda: "CPU" not in ray.available_resources())
        with pytest.raises(rollout.WorkerDied, match="1 CPU, and the cluster has 0 free"):
            rollout.ray.Collector(Counter, by_step, actors=1, placement_timeout=0.3)
        threading.Timer(1, first.close).start()
        with rollout.ray.Collector(Counter, by_step, actors=1, placement_timeout=None) as second:
            assert len(second.collect(steps=2)) == 2


def test_pipelined_rows_lag_by_no_more_than_stated():
    with rollout.ray.Collector(Noisy, Constant(), actors=2, lag=2, num_workers=0) as collector:
        parts = []
        for call in range(7):
            parts.append(collector.collect(steps=4))
            version = max(call - 2, 0)
            assert parts[-1].extras["policy_version"].tolist() == [version] * 8
            assert parts[-1].action.tolist() == [version % 3] * 8
            collector.set_weights({"action": np.array([(call + 1) % 3])})
        for refused in (partial(collector.collect, steps=5), partial(collector.evaluate, 1)):
            with pytest.raises(rollout.UsageError, match=r"flush\(\) them first"):
                refused()
        parts += [collector.flush(), collector.collect(steps=5)]
        assert parts[-1].extras["policy_version"].tolist() == [7] * 10
    assert_sound(rollout.concat(parts))


def test_envs_can_be_reached_while_the_actors_collect_and_a_run_resumes():
    with rollout.ray.Collector(Counter, Constant(), actors=2, lag=1, num_workers=0) as collector:
        collector.collect(steps=4)
        collector.set_attr("weights", np.ones(2), 1)
        collector.get_attr("weights", 1)[0][0] = 5  # it is the caller's own
        state = collector.state_dict() | {"policy_version": 7}
        collector.flush()
        collector.set_attr("weights", np.zeros(2))
        collector.load_state_dict(state)
        assert np.array(collector.get_attr("weights")).tolist() == [[0, 0], [1, 1]]
        assert set(collector.collect(steps=1).extras["policy_version"]) == {7}


def test_ctrl_c_stops_the_actors_and_loses_nothing():
    def interrupt(call):
        threading.Timer(1.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            call()

    with rollout.ray.Collector(Noisy, by_step, actors=2, lag=1) as collector:
        interrupt(lambda: collector.collect(steps=10**6))
        parts = [collector.flush(), collector.collect(steps=3), collector.flush()]
        assert set(parts[0].env_id) == {0, 1}
        assert_sound(rollout.concat(parts))

        seen = []
        interrupt(lambda: collector.evaluate(10**6, watch=seen.append))
        assert set(seen[-1].env_id) == {0, 1}
        assert len(collector.collect(steps=3)) == 6


def test_hosted_vector_envs_get_ids_and_seeds_of_their_own():
    host = partial(CartPoleVectorEnv, num_envs=5)
    with rollout.ray.Collector(host, by_step, actors=2, num_envs=2, seed=0) as collector:
        data = collector.collect(steps=30)
        assert collector.num_envs == 20
    assert set(data.env_id) == set(range(20))
    assert_sound(data)


def test_roles_are_merged_and_updated_one_by_one():
    policies = {"first": Constant(0), "rest": Constant(0)}
    roles = {"roles": lambda env_id, _: "rest" if env_id else "first", "num_envs": 2}
    with rollout.ray.Collector(Counter, policies, actors=2, info_keys=["count"], **roles) as both:
        assert set(both.action_space) == {"first", "rest"}
        both.set_weights({"first": {"action": np.array([1])}})
        both.set_weights({"rest": {"action": np.array([2])}})
        data, episodes = both.collect(steps=2), both.evaluate(4)
    assert data["first"].action.tolist() == [1, 1]
    assert data["rest"].action.tolist() == [2] * 6
    assert data["rest"].env_id.tolist() == [1, 2, 3] * 2
    assert data["rest"].infos["count"].tolist() == [1, 1, 1, 2, 2, 2]
    assert episodes["rest"].env_id.tolist() == [1, 2, 3]


def test_an_actor_has_a_worker_per_cpu_with_one_thread_each(cluster):
    node = cluster.add_node(num_cpus=2, object_store_memory=100 * 2**20)
    with rollout.ray.Collector(Counter, by_step, actors=1, cpus_per_actor=2) as collector:
        workers = [psutil.Process(worker["pid"]) for worker in collector.stats()["workers"]]
        assert [worker.environ()["OMP_NUM_THREADS"] for worker in workers] == ["1", "1"]
    cluster.remove_node(node)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"actors": 0}, ValueError, "actors to be at least 1"),
        ({"lag": -1}, ValueError, "lag to be at least 0"),
        ({"seed": [1]}, TypeError, "seed to be an integer"),
        ({"on_failure": "retry"}, ValueError, "'raise' or 'restart'"),
        ({"num_env": 2}, TypeError, "num_env"),
        ({"probe": threading.Lock()}, TypeError, "env and policy cannot be pickled"),
        ({"address": "127.0.0.1:1"}, rollout.UsageError, "already initialised"),
        ({"cpus_per_actor": 9, "placement_timeout": 0.3}, rollout.WorkerDied, "needs 9 CPUs"),
        ({"placement_timeout": -1}, ValueError, "0 or more seconds"),
    ],
)
def test_bad_arguments_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        rollout.ray.Collector(Counter, by_step, **{"actors": 1} | keywords)
