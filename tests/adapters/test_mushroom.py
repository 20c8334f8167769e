import os
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mushroom_rl.core import Environment, MDPInfo
from mushroom_rl.environments import CarOnHill, GridWorld, InvertedPendulum, Segway
from mushroom_rl.utils.spaces import Box, Discrete

import rollout
from rollout.adapters.mushroom import MultiprocessEnvironment


class Walk(Environment):
    """Its `reset` also returns an info, as on the dev branch. The state is (place, noise)."""

    def __init__(self, goal=3, marker=None):
        super().__init__(MDPInfo(Box(-9.0, 9.0, (2,)), Discrete(3), gamma=0.9, horizon=4))
        self.goal, self.marker, self.stops = goal, marker, 0

    @staticmethod
    def generate(goal):
        return Walk(goal + 100)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self, state=None):
        self.state = np.array([0, self.rng.random()]) if state is None else np.array(state, float)
        return self.state, {"from": self.state[0]}

    def step(self, action):
        if self.marker and self.state[0] == 2 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        self.state[:] = self.state[0] + action[0], self.rng.random()
        return self.state, 1.0 + action[0], self.state[0] >= self.goal, {"moved": action[0]}

    def render(self, record=False):
        return np.full((2, 2, 3), 1 + self.state[0], np.uint8) if record else None

    def stop(self):
        self.stops += 1


def constant(action):
    return lambda batch: np.full((len(batch), 1), action)


@pytest.mark.parametrize(
    "create",
    [partial(GridWorld, 2, 3, goal=(1, 2)), partial(InvertedPendulum, horizon=7), CarOnHill],
    ids=["grid", "pendulum", "car"],
)
def test_built_in_envs_match_a_serial_run(create):
    with rollout.Pool(create, 3, num_workers=1 if create is CarOnHill else 0) as pool:
        pool.action_space.seed(0)
        collector = rollout.Collector(
            pool, lambda batch: np.array([pool.action_space.sample() for _ in batch.env_id])
        )
        data = collector.collect(steps=120)
    assert len(data.episodes) >= 3
    for env_id in range(3):
        env, steps = create(), 0
        state = env.reset().copy()
        for row in np.flatnonzero(data.env_id == env_id):
            assert data.obs[row].tolist() == state.tolist()
            state, reward, absorbing, _ = env.step(data.action[row].copy())
            steps += 1
            assert data.next_obs[row].tolist() == state.tolist()
            assert (data.reward[row], data.terminated[row]) == (reward, absorbing)
            assert data.truncated[row] == (steps == env.info.horizon)
            if absorbing or steps == env.info.horizon:
                state, steps = env.reset().copy(), 0


def test_the_horizon_truncates_only_under_autoreset():
    for autoreset in (True, False):
        with rollout.Pool(Walk, num_workers=0, autoreset=autoreset) as pool:
            assert list(pool.recv().infos) == [{"from": 0}]
            flags = []
            for _ in range(5):
                pool.send([[0]])
                flags += pool.recv().outcomes.truncated.tolist()
        assert flags == [False, False, False, autoreset, False]


def test_states_frames_and_seeds_reach_the_env():
    with rollout.Pool(Walk, num_workers=0, seed=[7]) as pool:
        assert pool.recv().obs.tolist() == [[0, np.random.default_rng(7).random()]]
        pool.set_state(0, [2, 0.5])
        assert pool.recv().obs.tolist() == [[2, 0.5]]
        assert pool.render()[0].tolist() == np.full((2, 2, 3), 3).tolist()
        with pytest.raises(ValueError, match="from 0 to 2, found 3"):
            pool.send([[3]])


def test_a_restart_cuts_the_life_and_restarts_the_horizon(tmp_path):
    with rollout.Pool(partial(Walk, 9, tmp_path / "died"), 1, on_failure="restart") as pool:
        with pytest.warns(rollout.RestartWarning):
            data = rollout.Collector(pool, constant(1)).collect(steps=7)
        assert pool.stats()["restarts"] == 1
    assert data.obs[:, 0].tolist() == [0, 1, 0, 1, 2, 3, 0]
    assert np.flatnonzero(data.truncated).tolist() == [1, 5]


def triples(each):
    return st.lists(each, min_size=3, max_size=3).map(np.array)


COMMANDS = st.lists(
    st.tuples(
        st.sampled_from(["step", "step", "step", "reset", "one state", "states"]),
        triples(st.booleans()),
        triples(st.integers(0, 2)),
    ),
    max_size=20,
)


def test_the_adapter_matches_a_list_of_envs():
    ours = MultiprocessEnvironment(Walk, n_envs=3, num_workers=2)

    @settings(max_examples=60)
    @given(COMMANDS)
    def check(commands):
        envs, states, found, expected = [Walk() for _ in range(3)], np.zeros((3, 2)), [], []
        ours.seed(11)
        for index, env in enumerate(envs):
            env.seed(11 + index)
        for kind, mask, numbers in [("reset", np.ones(3, bool), np.zeros(3)), *commands]:
            rewards, absorbing, infos = np.zeros(3), np.zeros(3, bool), [{}, {}, {}]
            starts = np.column_stack([numbers, [0.1, 0.2, 0.3]])
            given_state = {"one state": starts[0], "states": starts}.get(kind)
            for i in np.flatnonzero(mask):
                if kind == "step":
                    states[i], rewards[i], absorbing[i], infos[i] = envs[i].step(numbers[[i]])
                else:
                    states[i], infos[i] = envs[i].reset(
                        starts[i] if kind == "states" else given_state
                    )
            if kind == "step":
                found.append(ours.step_all(mask, np.where(mask, numbers, 99)[:, None]))
                expected.append((states.copy(), rewards, absorbing, infos))
            else:
                found.append(ours.reset_all(mask, given_state))
                expected.append((states.copy(), infos))
        np.testing.assert_equal(found, expected)

    try:
        check()
    finally:
        ours.close_all()


def test_the_adapter_renders_stops_and_survives_misuse():
    envs = MultiprocessEnvironment.generate(Walk, 5, n_envs=3, num_workers=0)
    assert (envs.number, envs.info.horizon, envs.pool.get_attr("goal")) == (3, 4, [105] * 3)
    mask = np.array([False, True, False])
    envs.stop()
    with pytest.raises(ValueError, match=r"shape \(3,\), found bool of shape \(2,\)"):
        envs.reset_all(mask[:2])
    with pytest.raises(ValueError, match="an action for each of 3 envs"):
        envs.step_all(mask, np.ones((1, 1), int))
    assert envs.step_all(mask, np.full((3, 1), 2))[0][:, 0].tolist() == [0, 2, 0]
    assert envs.render_all(mask, record=True)[:, 0, 0, 0].tolist() == [0, 3, 0]
    assert envs.render_all(mask).tolist() == [None] * 3
    assert envs.render_all(~np.ones(3, bool), record=True).tolist() == [None] * 3
    assert envs.pool.get_attr("stops") == [1] * 3
    envs.close_all()
    envs.close_all()


def test_the_global_seed_repeats_a_run_whose_envs_all_differ():
    def starts():
        np.random.seed(3)
        envs = MultiprocessEnvironment(InvertedPendulum, random_start=True, n_envs=4, num_workers=0)
        states, infos = envs.reset_all(np.ones(4, bool))
        envs.close_all()
        assert infos == [{}] * 4
        return states[:, 0].tolist()

    first = starts()
    assert first == starts()
    assert len(set(first)) == 4


def test_segway_runs_though_one_of_its_bounds_is_reversed():
    env = Segway()
    env.reset()
    expected = [env.step(np.ones(1))[0].tolist() for _ in range(3)]
    with rollout.Pool(Segway, 1) as pool:
        assert pool.observation_space.high.tolist() == [np.pi / 2, 15, 75]
        data = rollout.Collector(pool, constant(1.0)).collect(steps=3)
    assert data.next_obs.tolist() == expected
