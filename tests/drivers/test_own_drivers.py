"""A factory may return a driver of the user's own, in each of the three shapes."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rollout
from rollout.drivers import AgentsDriver, Driver, HostDriver

SPACES = Box(0, 99, (), np.int64), Discrete(3)


class Piles:
    """A simulator that follows no protocol: piles of stones, from which one takes."""

    def __init__(self, *sizes):
        self.sizes = sizes
        self.left = np.array(sizes)

    def refill(self, which=...):
        self.left[which] = np.array(self.sizes)[which]


class One(Driver):
    def spaces(self, agent):
        return SPACES

    def reset(self, seed, options):
        self.env.refill()
        return self.env.left[0], {}

    def step(self, action):
        self.env.left -= action
        return self.env.left[0], action, self.env.left[0] <= 0, False, {}


class Several(AgentsDriver):
    spaces = One.spaces

    def reset(self, seed, options):
        self.env.refill()
        return dict(enumerate(self.env.left)), None

    def step(self, actions):
        self.env.left[list(actions)] -= list(actions.values())
        left = {agent: self.env.left[agent] for agent in actions}
        empty = {agent: count <= 0 for agent, count in left.items()}
        return left, actions, empty, dict.fromkeys(actions, False), None


class Batched(HostDriver):
    spaces = One.spaces
    size = 2

    def reset(self, seed, options):
        self.env.refill()
        return self.env.left, None

    def step(self, actions):
        self.env.left -= actions
        empty = self.env.left <= 0
        finals = {env: (self.env.left[env], None) for env in np.flatnonzero(empty)}
        self.env.refill(empty)
        return self.env.left, actions, empty, np.zeros(2, bool), None, finals


@pytest.mark.parametrize(
    ("driver", "expected"),
    [  # (env, agent, stones) at each step
        (One, [(0, 0, 2), (0, 0, 1), (0, 0, 2)]),
        (Several, [(0, 0, 2), (0, 1, 3), (0, 0, 1), (0, 1, 2), (0, 1, 1)]),
        (Batched, [(0, 0, 2), (1, 0, 3), (0, 0, 1), (1, 0, 2), (0, 0, 2), (1, 0, 1)]),
    ],
)
def test_a_driver_turns_any_simulator_into_rows(driver, expected):
    with rollout.Pool(lambda: driver(Piles(2, 3)), 1) as pool:
        assert (pool.observation_space, pool.action_space) == SPACES
        assert pool.get_attr("sizes", 0) == [(2, 3)]
        data = rollout.Collector(pool, lambda batch: np.ones(len(batch), int)).collect(steps=3)
    assert list(zip(data.env_id, data.agent, data.obs, strict=True)) == expected
    assert data.next_obs.tolist() == (data.obs - 1).tolist()
    assert data.terminated.tolist() == (data.obs == 1).tolist()
    assert data.reward.tolist() == [1] * len(expected)


def test_a_simulator_without_a_driver_is_an_error():
    with pytest.raises(rollout.EnvError, match=r"an env or a Driver, found .*Piles"):
        rollout.Pool(Piles, num_workers=0)
