"""RLGym's protocol, on envs that only follow it. RocketSim's tests need NumPy 1."""

from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout.drivers.rlgym import RLGymDriver
from tests.support import agents
from tests.support.agents import Relay, plain


class Echo:
    """Two agents that see `look(t)`, whatever their spaces say, and keep their actions."""

    def __init__(self, look=np.ones, declared=("real", 1), moves=("discrete", 3), reward=1):
        self.look, self.reward = look, reward
        self.observation_spaces = dict.fromkeys("ab", declared)
        self.action_spaces = dict.fromkeys("ab", moves)

    def reset(self):
        self.t = 1
        return dict.fromkeys("ab", self.look(self.t))

    def step(self, actions):
        self.t += 1
        self.actions = actions
        values = self.look(self.t), self.reward, False, False
        return tuple(dict.fromkeys("ab", value) for value in values)


def two_batches(make_env):
    with rollout.Pool(make_env, 1) as pool:
        first = pool.recv()
        pool.send([[0], [0]])
        return pool.observation_space, first, pool.recv()


@pytest.mark.parametrize("declared", [("real", 6), ("real", (2, 3)), ("real", 99), None, object()])
def test_steady_arrays_are_a_box(declared):
    space, _, batch = two_batches(lambda: Echo(lambda t: np.full((2, 3), t, np.int16), declared))
    assert isinstance(space, spaces.Box)
    assert (space.shape, space.dtype) == ((2, 3), np.int16)
    assert (batch.obs.shape, batch.obs.dtype) == ((2, 2, 3), np.int16)
    assert (batch.obs == 2).all()


def test_arrays_of_no_fixed_size_are_ragged():
    _, first, second = two_batches(lambda: Echo(lambda t: np.ones((t, 3)), ("real", -1)))
    assert (plain(first.obs.offsets), plain(second.obs.offsets)) == ([0, 1, 2], [0, 2, 4])
    assert second.obs.values.shape == (4, 3)


def test_arrays_may_vary_where_the_space_gives_no_size():
    with rollout.Pool(lambda: Echo(declared="entities"), 1) as pool:
        data = rollout.Collector(pool, lambda batch: [[0]] * len(batch)).collect(steps=3)
    assert [plain(obs) for obs in data.obs] == [[1] * n for n in (1, 1, 2, 2, 3, 3)]
    assert [plain(obs) for obs in data.next_obs] == [[1] * n for n in (2, 2, 3, 3, 4, 4)]


def test_an_array_that_leaves_its_declared_size_is_an_error():
    with pytest.raises(rollout.EnvError, match=r"agent 'a', observation: .*\(1,\), found .*\(2,\)"):
        two_batches(Echo)


def test_other_observations_and_rewards_travel_as_objects():
    def make_env():
        return Echo(lambda t: {"ball": Fraction(1, t)}, reward={"goal": 1})

    space, _, batch = two_batches(make_env)
    assert space == ("real", 1)
    assert list(batch.obs) == [{"ball": Fraction(1, 2)}] * 2
    assert list(batch.outcomes.reward) == [{"goal": 1}] * 2


def test_a_gymnasium_space_is_used_as_it_is():
    space = spaces.Dict(t=spaces.Discrete(9))
    for make_env in (
        lambda: Echo(lambda t: {"t": t}, space),
        lambda: RLGymDriver(Echo(lambda t: {"t": t}), observation_space=space),
    ):
        found, _, batch = two_batches(make_env)
        assert (found, plain(batch.obs["t"])) == (space, [2, 2])


@pytest.mark.parametrize(
    "actions",
    [
        np.array([[1], [2]], np.int32),
        np.ones((2, 8, 1)),
        [1, 2],
        [{"steer": Fraction(1, 3)}, "boost"],
        [np.arange(2), np.arange(3)],
    ],
)
def test_actions_arrive_as_they_were_given(actions):
    with rollout.Pool(lambda: Echo(lambda t: np.ones(1)), 1) as pool:
        pool.recv()
        pool.send(actions)
        assert repr(pool.get_attr("actions")) == repr([dict(zip("ab", actions, strict=True))])


@pytest.mark.parametrize(
    ("moves", "shape", "low", "high"), [(("discrete", 3), (1,), 0, 2), (("real", 8), (8,), -1, 1)]
)
def test_the_action_space_can_be_sampled(moves, shape, low, high):
    with rollout.Pool(lambda: Echo(moves=moves), 1) as pool:
        pool.action_space.seed(0)
        draws = np.array([pool.action_space.sample() for _ in range(200)])
    assert draws.shape[1:] == shape
    assert [draws.min(), draws.max()] == pytest.approx([low, high], abs=0.05)


def test_action_spaces_that_differ_ask_for_roles():
    with pytest.raises(rollout.EnvError, match=r"action spaces differ.*roles="):
        rollout.Pool([Echo, lambda: Echo(moves=("discrete", 4))])


def test_an_agent_that_is_done_repeats_its_action_unseen():
    with rollout.Pool(Relay, 1, probe=lambda env: env.shared_info) as pool:
        shown = []
        for t in range(5):
            batch = pool.recv()
            shown.append(len(batch))
            assert batch.probes == {0: {"steps": t}}
            pool.send(np.full((len(batch), 1), t))
        [actions] = pool.get_attr("actions")
    assert shown == [3, 3, 2, 2, 1]
    assert {a: plain(v) for a, v in actions.items()} == {"car-0": [1], "car-1": [3], "car-2": [4]}


def test_set_state_brings_back_agents_that_were_done():
    with rollout.Pool(Relay, 1) as pool:
        for _ in range(3):
            pool.send([[0]] * len(pool.recv()))
        pool.recv()
        pool.set_state(0, 40)
        batch = pool.recv()
        assert (plain(batch.obs[:, 0]), batch.first.all(), len(batch.cut)) == ([40] * 3, True, 2)
        pool.send([[5]] * 3)
        assert plain(pool.recv().outcomes.reward) == [15, 15.25, 15.5]


def test_the_seed_of_a_reset_reaches_the_global_generators():
    with rollout.Pool(lambda: Relay([2]), 1) as pool:
        seen = []
        for seed in (4, 5, 4):
            pool.reset(seed=[seed])
            seen.append(pool.recv(wait_all=True).obs[:, 1:])
    assert (seen[0] == seen[2]).all() and (seen[0] != seen[1]).all()


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, *args, **kwargs):
        return self.env.reset(*args, **kwargs)


@pytest.mark.parametrize(
    ("make_env", "play", "act"),
    [
        (Relay, agents.play_rlgym, agents.by_digest(9, (1,))),
        (agents.Churn, agents.play_pettingzoo, agents.by_digest(5)),
        (agents.Lineup, agents.play_lists, agents.by_digest(4)),
    ],
)
def test_a_wrapper_that_forwards_everything_keeps_the_protocol(make_env, play, act):
    with rollout.Pool(lambda: Forwarding(make_env()), 1, seed=[3]) as pool:
        assert agents.pool_rows(pool, act, 20) == agents.serial_rows(play, make_env, [3], act, 20)
