import sys
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import rollout
from rollout._os.memory import free_memory
from rollout.adapters import sb3
from rollout.adapters.sb3 import SB3MultipleInstanceEnv, VecEnv, skip_padding
from tests.support.adapter_envs import Duel, Lineups, SimGym, Teams, Troubled, assert_same


def build(env_fns, num_workers=0, **keywords):
    return closing(VecEnv(env_fns, num_workers=num_workers, padding=True, **keywords))


BLANK = {"who": np.zeros(2, np.uint8)}


class SerialMatch:
    """What the rows of one match should show, agent by agent."""

    def __init__(self, env):
        self.env, self.size = env, len(env.possible_agents)
        self.agent_of_row, self.reset_infos = [None] * self.size, [{"padded": True}] * self.size
        self.assign_rows(*env.reset(seed=0))

    def assign_rows(self, observations, infos):
        for name in self.env.agents:
            if name not in self.agent_of_row:
                row = self.agent_of_row.index(None)
                self.agent_of_row[row], self.reset_infos[row] = (
                    name,
                    infos[name] | {"padded": False},
                )
        self.obs = [(observations[name] if name else BLANK)["who"] for name in self.agent_of_row]

    def step(self, actions):
        before = self.agent_of_row
        given = {name: action for name, action in zip(before, actions, strict=True) if name}
        observations, rewards, _, truncated, infos = self.env.step(given)
        over = not self.env.agents
        self.agent_of_row = [name if name in self.env.agents else None for name in before]
        for row, name in enumerate(before):
            if over or (name and not self.agent_of_row[row]):
                self.reset_infos[row] = {"padded": True}
        self.assign_rows(*(self.env.reset() if over else (observations, infos)))
        for name, successor in zip(before, self.agent_of_row, strict=True):
            info = {"TimeLimit.truncated": bool(name and truncated[name]), "padded": not name}
            if done := over or name != successor:
                info["terminal_observation"] = observations[name] if name else BLANK
            yield rewards.get(name, 0), done, info | infos.get(name, {})


lineups = st.lists(st.sampled_from("abcd"), min_size=1, unique=True).map("".join)
matches = st.lists(st.lists(lineups, min_size=1, max_size=4), min_size=1, max_size=3)


def check_against_serial(scripts, num_workers):
    env_fns = [partial(Lineups, *episodes) for episodes in scripts]
    oracles = [SerialMatch(env_fn()) for env_fn in env_fns]
    stops = np.cumsum([oracle.size for oracle in oracles])
    rng = np.random.default_rng(0)
    with build(env_fns, num_workers) as envs:
        envs.seed(0)
        obs = envs.reset()
        for _ in range(12):
            assert_same(obs, {"who": np.array([row for each in oracles for row in each.obs])})
            assert envs.active.tolist() == [
                bool(name) for each in oracles for name in each.agent_of_row
            ]
            assert envs.reset_infos == [info for each in oracles for info in each.reset_infos]
            actions = np.where(envs.active, rng.integers(50, size=stops[-1]), -1)
            shares = zip(oracles, np.split(actions, stops[:-1]), strict=True)
            rows = [row for oracle, share in shares for row in oracle.step(share)]
            rewards, dones, infos = zip(*rows, strict=True)
            obs, *rest = envs.step(actions if rng.integers(2) else actions.tolist())
            assert_same(rest, [np.float32(rewards), np.array(dones), list(infos)])


@settings(max_examples=100)
@given(st.lists(matches, min_size=1, max_size=3))
def test_rows_follow_agents_that_die_join_and_return(scripts):
    check_against_serial(scripts, num_workers=0)


def test_rows_follow_agents_in_processes():
    check_against_serial([[["ab", "b", "bc"], ["a"]], [["a", "b"]], [["abcd", "d", "ad"]]], 2)


def test_list_style_matches_of_changing_size():
    # Building the vector env takes each match's first reset.
    with build([partial(Teams, [1, 1, 3]), partial(Teams, [2])], 2) as envs:
        assert envs.env_ids.tolist() == [0, 0, 0, 1, 1]
        assert_same(envs.reset(), np.float32([[1, 0], [0, 0], [0, 0], [1, 0], [2, 0]]))
        actions = np.float32([[1, 0], [2, 0], [3, 0], [4, 0], [5, 0]])
        for _ in range(3):
            obs, rewards, dones, infos = envs.step(actions)
        assert (rewards.tolist(), dones.all()) == ([1, 0, 0, 4, 5], True)
        assert [info["padded"] for info in infos] == [False, True, True, False, False]
        finals = [info["terminal_observation"].tolist() for info in infos]
        assert finals == [[1, 3], [0, 0], [0, 0], [1, 3], [2, 3]]
        assert obs[:, 0].tolist() == [1, 2, 3, 1, 2]
        assert envs.step(actions)[1].tolist() == [1, 2, 3, 4, 5]
        with pytest.raises(ValueError, match="each of 5 rows, found 4"):
            envs.step(actions[:4])


def test_max_agents():
    env_fn = partial(Teams, [2, 3], declared=False)
    with build([env_fn]) as envs, pytest.raises(rollout.UsageError, match="larger max_agents"):
        envs.reset()
    with pytest.raises(rollout.UsageError, match="at most 1 agents in match 0, found 2"):
        build([env_fn], max_agents=1)
    with pytest.raises(ValueError, match="each of 2 matches, found 1"):
        build([env_fn] * 2, max_agents=[3])
    with build([env_fn] * 2, max_agents=[3, 4]) as envs:
        assert envs.reset()[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 0]


def test_calls_take_rows_and_run_once_per_match():
    with build([partial(Lineups, ["ab"]), partial(Lineups, ["abc"])], 2) as envs:
        assert envs.env_method("bump", indices=[2, -1, 3]) == [1, 1, 1]
        assert envs.env_method("bump") == [1, 1, 2, 2, 2]
        envs.set_attr("bumps", 7, indices=1)
        assert envs.get_attr("bumps") == [7, 7, 2, 2, 2]
        envs.set_options([{"row": row} for row in range(5)])
        envs.reset()
        assert envs.get_attr("options.row") == [0, 0, 2, 2, 2]


@pytest.mark.parametrize(
    ("env_fn", "length"),
    [
        (partial(simple_spread_v4.parallel_env, max_cycles=5), 5),
        (partial(Teams, [1, 3]), 3),
        (Duel, 4),
    ],
    ids=["pettingzoo", "lists", "rlgym"],
)
def test_ppo_trains_on_matches(env_fn, length):
    torch.set_num_threads(1)
    with closing(VecNormalize(VecMonitor(VecEnv(env_fn, num_instances=2)))) as envs:
        model = PPO("MlpPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, seed=0)
        skip_padding(model)
        before = model.policy.parameters_to_vector()
        after = model.learn(32 * envs.num_envs).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (before != after).any()
    assert {episode["l"] for episode in model.ep_info_buffer} == {length}


def test_launches_are_staggered():
    start = time.monotonic()
    with build(Troubled, num_instances=3, wait_time=0.3) as envs:
        assert max(envs.get_attr("built_at")) - start >= 0.6


@pytest.mark.parametrize(("cpus", "free", "expected"), [(3, 2**50, 3), (3, 0, 1), (1, 2**50, 1)])
def test_auto_builds_what_cpus_and_memory_allow(monkeypatch, cpus, free, expected):
    monkeypatch.setattr(sb3, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(sb3, "free_memory", lambda: free)
    with build(Duel, None, num_instances="auto") as envs:
        assert envs.num_instances == expected
        assert envs.reset().shape == (2 * expected, 3)


def test_free_memory_heeds_cgroups(tmp_path):
    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")
    write("proc/self/cgroup", "0::/jobs/ours\n")
    write("sys/fs/cgroup/jobs/ours/memory.max", "max\n")
    assert free_memory(tmp_path) == 8192
    write("sys/fs/cgroup/jobs/memory.max", "5000\n")
    write("sys/fs/cgroup/jobs/memory.current", "3000\n")
    write("sys/fs/cgroup/jobs/memory.stat", "active_file 100\ninactive_file 20\n")
    assert free_memory(tmp_path) == 2120
    assert free_memory() > 0


@pytest.fixture
def rlgym_sim(monkeypatch):
    """It is on no package index, so a class with the constructor of its `Gym` stands in."""
    monkeypatch.setitem(sys.modules, "rlgym_sim.gym", SimpleNamespace(Gym=SimGym))


def sim_match(*sizes):
    return SimpleNamespace(agents=max(sizes), sizes=sizes)


@pytest.mark.usefixtures("rlgym_sim")
def test_a_list_of_matches_is_padded_without_being_asked():
    given = [sim_match(3, 1), sim_match(2)]
    with closing(SB3MultipleInstanceEnv(given, None, 0, 4, 0.8, True)) as envs:
        assert (envs.n_agents_per_env, envs.num_envs) == ([3, 2], 5)
        assert envs.get_attr(("_match", "agents")) == [3, 3, 3, 2, 2]
        assert envs.get_attr("settings") == 5 * [(True, 0.8, 4, 1, 1)]
        assert len(set(envs.get_attr("pid"))) == 2
        assert envs.reset()[:, 0].tolist() == [1, 0, 0, 1, 2]
        for t in 1, 2, 3:
            obs, rewards, dones, _ = envs.step(np.ones((5, 2)))
            assert (rewards.tolist(), dones.tolist()) == ([1, 0, 0, 1, 1], 5 * [t == 3])
        assert obs[:, 0].tolist() == [1, 2, 3, 1, 2]


@pytest.mark.usefixtures("rlgym_sim")
@pytest.mark.parametrize("num_instances", [2, "auto"])
def test_a_function_is_called_for_each_instance(monkeypatch, num_instances):
    monkeypatch.setattr(sb3, "usable_cpus", lambda: 2)
    sizes = iter([1, 4])
    with closing(SB3MultipleInstanceEnv(lambda: sim_match(next(sizes)), num_instances)) as envs:
        assert envs.n_agents_per_env == [1, 4]
        assert envs.get_attr("settings", 0) == [(False, 0.5, 8, 1, 1)]


@pytest.mark.usefixtures("rlgym_sim")
def test_a_script_for_the_original_learns_from_no_padding():
    with closing(SB3MultipleInstanceEnv([sim_match(3, 1), sim_match(2)])) as envs:
        model = PPO("MlpPolicy", VecMonitor(envs), n_steps=6, batch_size=30, n_epochs=1).learn(30)
        (learned,) = model.rollout_buffer.get()
        assert len(learned.observations) == 24 and learned.observations[:, 0].all()
        assert len(model.ep_info_buffer) == 8
        with pytest.raises(rollout.UsageError, match="is padding"):
            SAC("MlpPolicy", envs, buffer_size=100).learn(30)


@pytest.mark.usefixtures("rlgym_sim")
def test_what_is_no_match_is_refused():
    with pytest.raises(TypeError, match="num_instances"):
        SB3MultipleInstanceEnv(partial(sim_match, 2))
    for wrong in sim_match(2), [partial(sim_match, 2)], lambda: Teams([2]):
        with pytest.raises(TypeError, match="expected a list of rlgym_sim matches"):
            SB3MultipleInstanceEnv(wrong, 1)


@pytest.mark.parametrize(("free", "expected"), [(2**50, 64), (2**30, 5), (0, 1)])
def test_the_estimate_heeds_cpus_and_memory(monkeypatch, free, expected):
    monkeypatch.setattr(sb3, "usable_cpus", lambda: 64)
    monkeypatch.setattr(sb3, "free_memory", lambda: free)
    assert SB3MultipleInstanceEnv.estimate_supported_processes() == expected
