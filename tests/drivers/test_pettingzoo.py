import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4, simple_tag_v4

import rollout
from tests.support import agents
from tests.support.agents import by_digest, plain

THROUGH = pytest.mark.parametrize("through", [agents.pool_rows, agents.collector_rows])


def zombies():
    from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies

    return knights_archers_zombies.parallel_env(spawn_delay=2, max_zombies=20)


def check(through, make_env, act, steps, **settings):
    seeds = [11, 12, 13]
    expected = agents.serial_rows(agents.play_pettingzoo, make_env, seeds, act, steps)
    with rollout.Pool(make_env, 3, num_workers=2, seed=seeds, **settings) as pool:
        assert through(pool, act, steps) == expected
    return expected


@THROUGH
def test_simple_spread_matches_a_serial_run(through):
    rows = check(through, simple_spread_v4.parallel_env, by_digest(5), 60)
    assert sum(row.truncated for row in rows) == 3 * 3 * 2


@THROUGH
def test_simple_tag_matches_a_serial_run_with_a_role_for_each_side(through):
    def side(env_id, agent):
        return agent.partition("_")[0]

    rows = check(through, simple_tag_v4.parallel_env, by_digest(5), 60, roles=side)
    assert {len(row.obs) for row in rows} == {14, 16}


@THROUGH
def test_knights_and_archers_that_die_match_a_serial_run(through):
    rows = check(through, zombies, by_digest(6), 170)
    steps = {(row.env_id, row.t) for row in rows if row.terminated}
    assert any((row.env_id, row.t) in steps and not row.terminated for row in rows)


def test_spaces_that_differ_ask_for_roles():
    with pytest.raises(rollout.EnvError, match=r"'adversary_0' has .*'agent_0' has .*roles="):
        rollout.Pool(simple_tag_v4.parallel_env, 1)


class Leaving:
    """In its second step, "a" leaves `agents`, and `edit` changes what is said about that."""

    observation_spaces = dict.fromkeys("abc", spaces.Discrete(99))
    action_spaces = dict.fromkeys("abc", spaces.Discrete(2))

    def __init__(self, edit):
        self.edit = edit

    def reset(self, seed=None, options=None):
        return self.set_state((options or {}).get("t", 0))

    def set_state(self, t):
        self.t, self.agents = t, ["a", "b"]
        return dict.fromkeys([*self.agents, "common"], t), {"a": {"mask": [1, 0]}, "common": 3}

    def step(self, actions):
        self.t += 1
        result = [dict.fromkeys(self.agents, value) for value in (self.t, 5, False, False)]
        actions.clear()
        if self.t == 2:
            self.agents = ["b"]
            self.edit(self, *result)
        return *result, {"b": {"t": self.t}}


def unflagged(env, obs, rewards, terminated, truncated):
    pass


def unmentioned(env, *tables):
    for table in tables:
        del table["a"]


def truncated_unseen(env, obs, rewards, terminated, truncated):
    truncated["a"] = True
    del obs["a"]


def replaced(env, obs, *tables):
    unmentioned(env, obs, *tables)
    env.agents, obs["c"] = ["c", "b"], 50


def collect(make_env, steps=3):
    with rollout.Pool(make_env, 1) as pool:
        return rollout.Collector(pool, agents.naming(lambda obs: 0)).collect(steps=steps)


@pytest.mark.parametrize(
    ("edit", "reward", "terminated", "next_obs"),
    [
        (unflagged, 5, True, 2),
        (unmentioned, 0, True, 1),
        (truncated_unseen, 5, False, 1),
        (replaced, 0, True, 1),
    ],
)
def test_an_agent_that_leaves_ends_its_life(edit, reward, terminated, next_obs):
    rows = agents.rows_of(collect(lambda: Leaving(edit)))
    assert [row[4:] for row in rows if row.name == "a"] == [
        (0, 0, 5, False, False, 1),
        (1, 0, reward, terminated, not terminated, next_obs),
    ]
    assert [row.step for row in rows if row.name == "b"] == [0, 1, 2]
    assert [(r.t, r.obs) for r in rows if r.name == "c"] == [(2, 50)] * (edit is replaced)


@pytest.mark.parametrize(("table", "what"), [(0, "observation"), (1, "reward"), (2, "terminated")])
def test_a_living_agent_that_is_left_out_is_an_error(table, what):
    with pytest.raises(
        rollout.EnvError, match=rf"env 0 failed in step: .*({what}.*'b'|'b'.*{what})"
    ):
        collect(lambda: Leaving(lambda env, *tables: tables[table].pop("b")))


class Reusing:
    """Its agents' observations are rows of one buffer, which closes up when "a" is dropped."""

    observation_spaces = dict.fromkeys("ab", spaces.Dict(at=spaces.Box(0, 99, (1,))))
    action_spaces = dict.fromkeys("ab", spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        self.agents, self.buffer = ["a", "b"], np.float32([[10], [20]])
        return {"a": {"at": self.buffer[0]}, "b": {"at": self.buffer[1]}}, {}

    def step(self, actions):
        self.agents, self.buffer[0] = ["b"], 21
        return {"b": {"at": self.buffer[0]}}, {"b": 0}, {"b": False}, {"a": True, "b": False}, {}


def test_the_previous_observation_stands_in_even_if_the_env_has_overwritten_it():
    with rollout.Pool(Reusing, 1, num_workers=0) as pool:
        pool.send([0] * len(pool.recv()))
        assert pool.recv().outcomes.next_obs["at"].tolist() == [[10], [21]]


def test_infos_options_and_set_state():
    with rollout.Pool(lambda: Leaving(unflagged), 1) as pool:
        assert list(pool.recv().infos) == [{"mask": [1, 0]}, {}]
        pool.send([0, 0])
        assert list(pool.recv().outcomes.infos) == [{}, {"t": 1}]
        pool.reset(options={"t": 20})
        assert plain(pool.recv().obs) == [20, 20]
        pool.set_state(0, 30)
        batch = pool.recv()
        assert (plain(batch.obs), list(batch.cut)) == ([30, 30], [(0, 0), (0, 1)])


class Bare:
    """No list of agents: only its dicts say who is there."""

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return {0: np.zeros(1), 1: np.zeros(1)}, {}

    def step(self, actions):
        self.t += 1
        obs = dict.fromkeys(actions, np.full(1, self.t))
        ended = {agent: self.t > agent for agent in actions}
        return obs, dict.fromkeys(actions, 1), ended, dict.fromkeys(actions, False), {}


def test_an_env_needs_no_list_of_agents():
    data = collect(Bare, steps=4)
    assert plain(data.episodes.lengths) == [1, 2, 1, 2]
