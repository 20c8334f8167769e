"""Lives, roles and live control, whatever the protocol."""

from collections import defaultdict
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from tests.support import agents
from tests.support.agents import (
    Churn,
    Lineup,
    Relay,
    Swelling,
    Visitors,
    by_digest,
    naming,
    plain,
    rows_of,
)

PROTOCOLS = {
    "pettingzoo": (Churn, agents.play_pettingzoo, by_digest(5)),
    "rlgym": (Relay, agents.play_rlgym, by_digest(9, (1,))),
    "lists": (Lineup, agents.play_lists, by_digest(4)),
}


@pytest.mark.parametrize("through", [agents.pool_rows, agents.collector_rows])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_row_matches_a_serial_run(protocol, through):
    make_env, play, act = PROTOCOLS[protocol]
    seeds = [5, 6, 7]
    with rollout.Pool(make_env, 3, num_workers=3, seed=seeds) as pool:
        assert through(pool, act, 90) == agents.serial_rows(play, make_env, seeds, act, 90)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("through", [agents.pool_rows, agents.collector_rows])
def test_roles_that_come_and_go_lose_no_row(through, workers):
    act, seeds = by_digest(5), list(range(7))
    expected = agents.serial_rows(agents.play_pettingzoo, Churn, seeds, act, 60)
    with rollout.Pool(
        Churn, 7, num_workers=workers, seed=seeds, roles=lambda _, name: type(name).__name__
    ) as pool:
        assert through(pool, act, 60) == expected


@pytest.mark.usefixtures("start_method")
def test_an_agent_that_dies_and_returns_has_two_lives():
    with rollout.Pool(Visitors, 1) as pool:
        data = rollout.Collector(pool, lambda batch: np.zeros(len(batch), int)).collect(steps=8)
        assert pool.get_attr("asked") == [["AC", "AC", "ABC", "BC", "BC", "BC", "ABC", "ABC"]]
    a, b = (data[data.obs[:, 0] == ord(name)] for name in "AB")
    assert plain(a.t) == [0, 1, 2, 6, 7]
    assert plain(a.step) == [0, 1, 2, 0, 1]
    assert plain(a.reward) == [1, 1, -1, 1, 1]
    assert plain(a.terminated) == [False, False, True, False, False]
    assert plain(a.next_row) == [1, 2, -1, 4, -1]
    assert plain(a.next_obs[:, 1]) == [1, 2, 3, 7, 8]
    assert len(set(a.life)) == 2
    assert plain(b.t) == [2, 3, 4, 5, 6, 7]  # joining is no transition
    assert plain(b.step) == [0, 1, 2, 3, 4, 5]
    assert (plain(data.episodes.returns), plain(data.episodes.lengths)) == ([1], [3])


def test_the_dead_are_only_in_outcomes_and_the_new_only_in_the_batch():
    with rollout.Pool(Visitors, 1) as pool:
        batches = []
        for _ in range(4):
            batches.append(pool.recv())
            pool.send([0] * len(batches[-1]))
    joined, died = batches[2:]
    assert (joined.agent_ids, plain(joined.first)) == (["A", "C", "B"], [False, False, True])
    assert joined.outcomes.agent_ids == ["A", "C"]
    assert (died.agent_ids, plain(died.agent)) == (["C", "B"], [1, 2])
    assert died.outcomes.agent_ids == ["A", "C", "B"]
    assert not died.outcomes.episode_over.any()


@pytest.mark.usefixtures("start_method")
def test_agent_counts_and_observations_grow():
    counts, lengths = [2, 6, 3, 40, 2], [100, 100, 7, 100_000, 1]
    with rollout.Pool(lambda: Swelling(counts, lengths), 2, num_workers=1) as pool:
        batch = pool.recv(wait_all=True)
        for count, length in zip(counts, lengths, strict=True):
            numbers = [*range(count)] * 2
            assert batch.agent_ids == [f"agent-{i}" for i in numbers]
            assert plain(batch.obs.lengths) == [length] * 2 * count
            assert np.array_equal(batch.obs.values, np.repeat(numbers, length))
            pool.send(np.arange(2 * count)[:, None])
            batch = pool.recv(wait_all=True)
            assert plain(batch.outcomes.reward) == [*range(2 * count)]
            assert batch.outcomes.agent_ids == [f"agent-{i}" for i in numbers]


def test_a_collector_grows_with_agent_counts_and_observations():
    counts, lengths = [2, 6, 3, 40], [10, 10, 7, 10_000]
    with rollout.Pool(lambda: Swelling(counts, lengths), 1) as pool:
        data = rollout.Collector(pool, lambda batch: batch.agent[:, None]).collect(steps=4)
    assert plain(data.reward) == plain(data.agent) == [i for n in counts for i in range(n)]
    assert plain(data.obs.lengths) == plain(np.repeat(lengths, counts))
    assert np.array_equal(data.next_obs.values, np.repeat(data.agent, data.obs.lengths))


@pytest.mark.parametrize("count", [0, 100_000])
@pytest.mark.usefixtures("start_method")
def test_an_agent_count_past_the_limit_is_refused(count):
    with rollout.Pool(lambda: Swelling([2, count], [1, 1]), 1) as pool:
        pool.send(np.zeros((len(pool.recv()), 1), int))
        with pytest.raises(
            rollout.EnvError, match=rf"env 0 .* 1 to [\d,]+ agents, found {count:,}"
        ):
            pool.recv()
            pool.recv()


def lives_of(rows):
    """Row numbers, life by life."""
    lives, current = [], {}
    for number, row in enumerate(rows):
        if row.step == 0:
            lives.append([])
            current[row.env_id, row.name] = lives[-1]
        current[row.env_id, row.name].append(number)
    return lives


def test_advantages_follow_each_life():
    act, seeds, gamma, lam = by_digest(5), [1, 2, 3], 0.9, 0.8
    rows = agents.serial_rows(agents.play_pettingzoo, Churn, seeds, act, 80)
    expected = {}
    for life in lives_of(rows):
        advantage = 0
        for row in (rows[number] for number in reversed(life)):
            target = row.reward + gamma * row.next_obs[2] * (not row.terminated)
            advantage = target - row.obs[2] + gamma * lam * advantage
            expected[row.env_id, row.t, row.name] = advantage
    with rollout.Pool(Churn, 3, seed=seeds) as pool:
        data = rollout.Collector(pool, naming(act)).collect(steps=80)
    advantages, _ = rollout.gae(data, data.obs[:, 2], data.bootstrap.obs[:, 2], gamma, lam)
    keys = zip(data.env_id, data.t, data.extras["name"], strict=True)
    assert dict(zip(keys, advantages, strict=True)) == pytest.approx(expected)


def test_recurrent_state_follows_each_life():
    act, seeds = by_digest(5), [1, 2, 3, 4]

    def policy(batch):  # its state is the sum of what the life has seen
        state = np.zeros(len(batch)) if batch.state is None else batch.state
        named = naming(act)(batch)
        return rollout.Act(named.action, named.extras | {"sum": state}, state + batch.obs[:, 2])

    with rollout.Pool(Churn, 4, seed=seeds) as pool:
        collector = rollout.Collector(pool, policy)
        parts = [collector.collect(steps=15) for _ in range(4)]
    rows = agents.serial_rows(agents.play_pettingzoo, Churn, seeds, act, 60)
    expected = {}
    for life in lives_of(rows):
        seen = 0.0
        for row in (rows[number] for number in life):
            expected[row.env_id, row.t, row.name] = seen
            seen += row.obs[2]
    data = rollout.concat(parts)
    keys = zip(data.env_id, data.t, data.extras["name"], strict=True)
    assert dict(zip(keys, data.extras["sum"], strict=True)) == expected
    for part in parts:
        last = part[part.bootstrap_rows]
        assert plain(part.bootstrap.state) == plain(last.extras["sum"] + last.obs[:, 2])


def test_self_play_stores_and_counts_only_the_recorded_role():
    def learner(obs):
        return np.array([agents.digest(obs) % 4])

    def opponent(obs):
        return np.array([4 + agents.digest(obs) % 5])

    class Duel(Relay):
        def look(self):  # the oracle's one policy tells the sides apart by the last value
            return {a: np.append(o[:2], a == "car-0") for a, o in super().look().items()}

    def either(obs):
        return learner(obs) if obs[2] else opponent(obs)

    rows = agents.serial_rows(agents.play_rlgym, Duel, [3, 4], either, 40)
    with rollout.Pool(
        Duel, 2, num_workers=2, seed=[3, 4], roles=lambda _, a: "us" if a == "car-0" else "them"
    ) as pool:
        policies = {"us": naming(learner), "them": naming(opponent)}
        collector = rollout.Collector(pool, policies, record=["us"])
        data = collector.collect(steps=40)
        assert list(data) == ["us"]
        assert rows_of(data) == [row for row in rows if row.name == "car-0"]
        assert len(collector.collect(total=50)["us"]) >= 50
        assert plain(collector.evaluate(episodes=4)["us"].lengths) == [2] * 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_restart_cuts_the_lives_of_one_worker_only(protocol):
    make_env, play, act = PROTOCOLS[protocol]
    expected = agents.serial_rows(play, make_env, [1, 2], act, 21)
    with rollout.Pool(make_env, 2, num_workers=2, seed=[1, 2], on_failure="restart") as pool:
        collector = rollout.Collector(pool, naming(act))
        before = collector.collect(steps=1)
        pool.apply(agents.crash_at_next_step, [1])
        with pytest.warns(rollout.RestartWarning, match="SIGKILL"):
            after = collector.collect(steps=20)
        assert pool.stats()["restarts"] == 1
    rows = rows_of(rollout.concat([before, after]))
    assert [r for r in rows if r.env_id == 0 or r.t == 0] == [
        r for r in expected if r.env_id == 0 or r.t == 0
    ]
    restarted = after[after.env_id == 1]
    assert set(restarted.t) == set(range(20))
    assert not set(restarted.life) & set(before.life)
    assert not restarted.step[restarted.t == 0].any()
    assert all(row.action == plain(act(row.obs)) for row in rows)


class Ledger:
    """Steps a pool of `Churn`s, and accounts for every life and every transition."""

    def __init__(self, pool):
        self.pool = pool
        self.transitions = defaultdict(list)
        self.logs = {}
        self.living = {}  # by life: its observation, and the action if it got one
        self.ended = set()
        self.waiting = {}  # by env: its lives

    def receive(self, **how):
        batch = self.pool.recv(**how)
        out = batch.outcomes
        for i, life in enumerate(plain(out.life)):
            obs, action = self.living[life]
            result = out.reward[i], out.terminated[i], out.truncated[i], out.next_obs[i]
            row = str(out.agent_ids[i]), obs, action, *map(plain, result)
            self.transitions[out.env_id[i]].append(row)
            self.living[life] = row[-1], None
            if out.terminated[i] or out.truncated[i]:
                self.end(life)
        for life, obs in zip(plain(batch.cut.life), plain(batch.cut.obs), strict=True):
            assert self.living[life][0] == obs
            self.end(life)
        assert not self.waiting.keys() & set(batch.env_id)
        for i, life in enumerate(plain(batch.life)):
            if batch.first[i]:
                assert life not in self.ended and life not in self.living
                self.living[life] = plain(batch.obs[i]), None
            assert self.living[life] == (plain(batch.obs[i]), None)
            self.waiting.setdefault(batch.env_id[i], []).append(life)

    def end(self, life):
        del self.living[life]
        self.ended.add(life)

    def answer(self, env_ids):
        actions = []
        for life in (life for env_id in env_ids for life in self.waiting.pop(env_id)):
            obs = self.living[life][0]
            actions.append(agents.digest(obs) % 5)
            self.living[life] = obs, actions[-1]
        self.pool.send(actions, env_ids)

    def play(self, move, random):
        pool = self.pool
        if move == "step":
            for _ in range(random.randint(1, 6)):
                if pool.in_flight or not self.waiting:
                    self.receive(wait_all=random.random() < 0.2)
                if self.waiting:
                    count = random.randint(1, len(self.waiting))
                    self.answer(random.sample(sorted(self.waiting), count))
        elif move == "reset":
            env_ids = random.sample(pool.env_ids, random.randint(1, pool.num_envs))
            pool.reset(env_ids)
            self.forget(env_ids)
        elif move == "add" and pool.num_workers < 4:
            pool.add_workers(1, envs_per_worker=random.randint(1, 3))
        elif move == "remove" and pool.num_workers > 1:
            self.read_logs()
            self.forget(pool.remove_workers(1))
        elif move == "minimum":
            pool.min_process_steps = random.choice([None, 1, 2, 3, 50])

    def forget(self, env_ids):
        self.waiting = {e: lives for e, lives in self.waiting.items() if e not in env_ids}

    def read_logs(self):
        self.logs |= zip(self.pool.env_ids, self.pool.get_attr("log"), strict=True)


MOVES = ["step", "step", "step", "reset", "reset", "add", "remove", "minimum"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(MOVES), min_size=12, max_size=30), st.integers(0, 2**31))
def test_no_schedule_loses_or_repeats_a_transition(moves, seed):
    random = Random(seed)
    with rollout.Pool(Churn, 5, num_workers=2, seed=seed, ordered=seed % 3 == 0) as pool:
        ledger = Ledger(pool)
        for move in ["step", *moves, "step"]:
            ledger.play(move, random)
        while pool.in_flight:
            ledger.receive()
        ledger.read_logs()
        assert sorted(ledger.waiting) == pool.env_ids
    assert set(ledger.living) == {life for lives in ledger.waiting.values() for life in lives}
    assert any(ledger.logs.values())
    for env_id in ledger.logs.keys() | ledger.transitions.keys():
        assert sorted(ledger.transitions[env_id]) == sorted(ledger.logs[env_id])
