"""Raw dm_envs, and the errors for protocols that we know and do not run."""

import dm_env
import numpy as np
import pytest
from dm_env import specs
from gymnasium import spaces

import rollout


class Walk(dm_env.Environment):
    """It falls off at 2 to the right, and runs out of time after 3 steps."""

    def observation_spec(self):
        return {
            "place": specs.Array((), np.int64),
            "rest": (specs.BoundedArray((2,), float, 0, 3),),
        }

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.place = self.time = 0
        return dm_env.restart(self.look())

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        end = dm_env.truncation if self.time == 3 else dm_env.transition
        return (dm_env.termination if self.place == 2 else end)(float(self.time), self.look())

    def look(self):
        return {"place": self.place, "rest": (np.full(2, float(self.time)),)}


def test_a_dm_env_ends_by_its_discount():
    with rollout.Pool(Walk, 2, num_workers=0) as pool:
        assert pool.action_space == spaces.Discrete(2)
        assert pool.observation_space["rest"][0] == spaces.Box(0, 3, (2,), float)
        data = rollout.Collector(pool, lambda batch: batch.env_id).collect(steps=3)
    still, walking = data[data.env_id == 0], data[data.env_id == 1]
    assert still.truncated.tolist() == [False, False, True]
    assert still.reward.tolist() == [1, 2, 3]
    assert not still.terminated.any()
    assert walking.terminated.tolist() == [False, True, False]
    assert walking.next_obs["place"].tolist() == [1, 2, 1]


def rlcard_game():
    import rlcard

    return rlcard.make("blackjack")


def openspiel_environment():
    from open_spiel.python import rl_environment

    return rl_environment.Environment("kuhn_poker")


def dm_envpool():
    import envpool

    return envpool.make_dm("CartPole-v1", num_envs=2)


@pytest.mark.parametrize(
    ("make", "way_out"),
    [
        (rlcard_game, "pettingzoo.classic"),
        (openspiel_environment, "pyspiel.load_game"),
        (dm_envpool, "envpool.make_gymnasium"),
    ],
)
def test_a_protocol_that_we_do_not_run_names_the_way_out(make, way_out):
    with pytest.raises(rollout.EnvError, match=f"does not run .*{way_out}"):
        rollout.Pool(make, 1)
