"""Scheduling, ownership and control."""

import os
import pickle
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from tests.support.envs import Counter, Echo, Noisy, Scripted, zeros


def test_episode_boundaries_as_a_table():
    with rollout.Pool(partial(Counter, 2), 1) as pool:
        table = []
        for _ in range(4):
            batch = pool.recv()
            outcomes = batch.outcomes
            columns = batch.obs, batch.first, batch.step, outcomes.next_obs, outcomes.terminated
            table.append([column.ravel().tolist() for column in columns])
            pool.send([0])
    assert table == [
        [[0], [True], [0], [], []],
        [[1], [False], [1], [1], [False]],
        [[0], [True], [0], [2], [True]],
        [[1], [False], [1], [1], [False]],
    ]


def test_the_minimum_is_gathered_and_capped_at_what_is_in_flight():
    envs = [partial(Counter, delay=delay) for delay in (0, 0.3, 0.6)]
    with rollout.Pool(envs, num_workers=3, min_process_steps=99) as pool:
        assert len(pool.recv()) == 3
        pool.send([0, 0, 0])
        pool.min_process_steps = 2
        assert pool.recv().env_id.tolist() == [0, 1]
        assert pool.recv().env_id.tolist() == [2]


def test_a_timeout_returns_what_is_ready():
    with rollout.Pool([Counter, partial(Counter, delay=1)], num_workers=2) as pool:
        pool.send(zeros(pool.recv(wait_all=True)))
        assert pool.recv(timeout=0.3, wait_all=True).env_id.tolist() == [0]
        empty = pool.recv(timeout=0)
        assert (empty.obs.shape, len(empty.outcomes)) == ((0, 1), 0)
        pool.send([])
        assert pool.recv().env_id.tolist() == [1]


def test_envs_are_answered_in_any_order_and_from_any_batch():
    with rollout.Pool(partial(Echo, spaces.Discrete(99)), 5, num_workers=2) as pool:
        pool.recv(wait_all=True)
        pool.send([13, 10], env_ids=[3, 0])
        assert pool.waiting().env_id.tolist() == [1, 2, 4]
        pool.send([12], env_ids=np.array([2]))
        pool.send([11, 14])
        assert pool.recv(wait_all=True).obs.tolist() == [10, 11, 12, 13, 14]


@pytest.mark.usefixtures("start_method")
def test_a_slow_env_holds_up_no_other_worker_and_does_not_starve():
    envs = [partial(Counter, delay=delay) for delay in (0, 0, 0.05, 0.05)]
    with rollout.Pool(envs, num_workers=2) as pool:
        steps = np.zeros(4, int)
        while steps.min() < 3:
            batch = pool.recv()
            steps[batch.outcomes.env_id] += 1
            pool.send(zeros(batch))
    assert steps[:2].min() > 3 * steps[2:].max()


def test_ordered_batches_replay_with_global_generators_and_a_stochastic_policy():
    class Global(Noisy):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + np.random.random() + random.random(), *rest

    def run():
        generator, log = np.random.default_rng(0), []
        with rollout.Pool(Global, 7, num_workers=3, seed=5, ordered=True) as pool:
            for _ in range(80):
                batch = pool.recv()
                log.append((batch.env_id.tolist(), batch.outcomes.reward.tolist()))
                pool.send(generator.integers(3, size=len(batch)))
        return log

    log = run()
    assert log == run()
    assert [env_ids for env_ids, _ in log] == [[0, 1, 3, 5], [2, 4, 6]] * 40


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.usefixtures("start_method")
def test_batches_belong_to_the_caller(num_workers):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (9000,), np.uint8), n=spaces.Tuple([spaces.Discrete(999)])
    )
    kept = []
    with rollout.Pool(partial(Echo, space), 3, num_workers=num_workers) as pool:
        pool.recv(wait_all=True)
        actions = {"image": np.zeros((3, 9000), np.uint8), "n": (np.zeros(3, int),)}
        for number in range(100):
            actions["image"][:] = actions["n"][0][:] = number
            pool.send(actions)
            kept.append(pool.recv(wait_all=True))
            kept[-1].env_id[:] = 99
            kept[-1].obs["image"][0] = 255
    for number, batch in enumerate(kept):
        assert (batch.obs["image"][1:] == number).all()
        assert (batch.obs["image"][0] == 255).all()
        assert (batch.outcomes.next_obs["image"] == number).all()
        assert batch.obs["n"][0].tolist() == [number] * 3
    copy = pickle.loads(pickle.dumps(kept[7]))
    assert (len(copy), copy.outcomes.next_obs["n"][0].tolist()) == (3, [7, 7, 7])


@pytest.mark.usefixtures("start_method")
def test_an_env_may_keep_and_edit_its_action():
    class Keeper(Scripted):
        def step(self, action):
            action += 1
            self.kept = [*getattr(self, "kept", []), action]
            return super().step(action)

    with rollout.Pool(partial(Keeper, [], action_space=spaces.Box(0, 9, (1,))), 1) as pool:
        for number in range(5):
            pool.recv()
            pool.send([[number]])
        assert np.ravel(pool.get_attr("kept")).tolist() == [1, 2, 3, 4, 5]


def test_without_autoreset_a_finished_env_waits():
    with rollout.Pool([partial(Counter, 1), Counter], autoreset=False) as pool:
        pool.send(zeros(pool.recv(wait_all=True)))
        batch = pool.recv(wait_all=True)
        assert (batch.env_id.tolist(), batch.outcomes.terminated.tolist()) == ([1], [True, False])
        with pytest.raises(rollout.UsageError, match="env 0 is finished"):
            pool.send([0], [0])
        pool.reset([0], options={"start": 3})
        pool.set_state(1, 4)
        batch = pool.recv(wait_all=True)
    assert (batch.obs.tolist(), batch.first.tolist()) == ([[3], [4]], [True, True])
    assert (list(batch.cut), batch.cut.obs.tolist()) == ([(1, 0)], [[1]])


def test_a_reset_follows_the_step_in_flight():
    with rollout.Pool([partial(Counter, 1), Counter], num_workers=1) as pool:
        pool.send(zeros(pool.recv(wait_all=True)))
        pool.reset(options={"start": 2})
        pool.reset(options=[{"start": 3}, {"start": 4}])
        batch = pool.recv(wait_all=True)
    assert batch.outcomes.next_obs.tolist() == [[1], [1]]
    assert batch.obs.tolist() == [[3], [4]]
    assert batch.cut.env_id.tolist() == [1]  # env 0's life had ended by itself


def test_a_seeded_reset_repeats_a_seeded_pool():
    with (
        rollout.Pool("CartPole-v1", 3, seed=4) as pool,
        rollout.Pool("CartPole-v1", 2, first_env_id=1) as other,
    ):
        first = pool.recv(wait_all=True).obs
        other.reset(seed=4)
        assert other.recv(wait_all=True).obs.tolist() == first[1:].tolist()
        pool.reset([2])
        assert pool.recv().obs.tolist() != first[2:].tolist()


def test_calls_follow_the_commands_already_sent():
    with rollout.Pool(partial(Counter, delay=0.02), 3, num_workers=2) as pool:
        pool.recv(wait_all=True)
        pool.send([0, 1, 2])
        assert pool.get_attr("action", [2, 0]) == [2, 0]
        assert pool.call("set_state", 7, env_ids=1)[0][0].tolist() == [7]
        pending = pool.apply([lambda env, n=n: env.count + n for n in (10, 20, 30)], wait=False)
        assert pool.recv(wait_all=True).obs.tolist() == [[1]] * 3
        assert pending.result() == [11, 27, 31]
        assert os.getpid() not in pool.apply(lambda env: os.getpid())


def test_render_gives_a_frame_per_env():
    with rollout.Pool(
        partial(gym.make, "CartPole-v1", render_mode="rgb_array"), 2, num_workers=1
    ) as pool:
        pool.recv(wait_all=True)
        assert [frame.shape for frame in pool.render()] == [(400, 600, 3)] * 2


def test_workers_come_and_go_with_steps_in_flight():
    with rollout.Pool(partial(Counter, delay=0.05), 2, num_workers=2) as pool:
        pool.send(zeros(pool.recv(wait_all=True)))
        assert pool.remove_workers(1) == [1]
        assert pool.add_workers(1, envs_per_worker=2) == [2, 3]
        batch = pool.recv(wait_all=True)
        assert batch.outcomes.env_id.tolist() == [0, 1]
        assert (batch.env_id.tolist(), batch.cut.env_id.tolist()) == ([0, 2, 3], [1])
        assert (pool.env_ids, pool.num_workers) == ([0, 2, 3], 2)


def test_stats_show_where_the_time_goes():
    with rollout.Pool([partial(Counter, delay=0.05), Counter], num_workers=2) as pool:
        for _ in range(3):
            pool.send(zeros(pool.recv(wait_all=True)))
        stats = pool.stats()
    assert (stats["batches"], stats["rows"], stats["mean_batch_size"]) == (3, 6, 2)
    slow, fast = stats["workers"]
    assert slow["busy_seconds"] >= 0.1 > fast["busy_seconds"] > 0
    assert stats["seconds"] > stats["waiting_seconds"] > stats["caller_seconds"] > 0
    assert slow["memory_bytes"] > 10**7


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_envs": 0}, ValueError, "num_envs to be at least 1"),
        ({"num_envs": 2.0}, TypeError, "num_envs to be an integer"),
        ({"num_envs": 10**9}, ValueError, "at most 1,048,576"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"min_process_steps": 0}, ValueError, "min_process_steps"),
        ({"seed": -1}, ValueError, "seed of 0 or more"),
        ({"seed": "1"}, TypeError, "integer seed"),
        ({"seed": [1], "num_envs": 2}, ValueError, "each of 2 envs, found 1"),
        ({"on_failure": "ignore"}, ValueError, "'raise' or 'restart'"),
        ({"step_timeout": float("nan")}, ValueError, "step_timeout"),
        ({"env": Counter()}, TypeError, "function that builds an env"),
        ({"env": [Counter], "num_envs": 2}, ValueError, "list of 2 envs"),
        ({"env": "CartPole-v9"}, rollout.EnvError, "failed in build.*v9"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        rollout.Pool(**{"env": Counter} | arguments)


def test_a_cut_is_delivered_even_if_its_reset_is_superseded():
    with rollout.Pool(Counter, 1, ordered=True) as pool:
        life = pool.recv().life.tolist()
        for _ in range(3):
            pool.reset()
        first, second = pool.recv(), pool.recv()
    assert (first.cut.life.tolist(), len(first)) == (life, 0)
    assert (len(second.cut), len(second)) == (0, 1)
