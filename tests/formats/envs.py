"""Envs without randomness. The fixtures hold pickles of them, so keep their names and fields."""

from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

from rollout.drivers import TurnsDriver


class Stairs(gymnasium.Env):
    """It shows its step, its level and its prize. An episode has five steps."""

    observation_space = spaces.Box(0, 99, (3,), np.float32)
    action_space = spaces.Discrete(3)
    level = prize = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), float(action), self.time == 5, False, {"time": self.time}

    def look(self):
        return np.float32([self.time, self.level, self.prize])

    def promote(self, by):
        self.level += by


def monitored():
    return RecordEpisodeStatistics(Stairs())


def hosted():
    return SyncVectorEnv([monitored] * 2)


class Duel(TurnsDriver):
    """Five moves, by turns, with vector rewards. `last_info` comes with the end."""

    SPACES = {  # noqa: RUF012
        "first": (
            spaces.Dict(
                frames=spaces.Box(0, 255, (2, 3), np.uint8),
                seen=spaces.Sequence(spaces.Box(0, 9, (2,)), stack=True),
            ),
            spaces.Discrete(3),
        ),
        "second": (spaces.Tuple([spaces.Text(4, charset="é"), spaces.MultiBinary(2)]),) * 2,
    }

    def __init__(self, last_info=None):
        super().__init__(SimpleNamespace(time=0, last_info=last_info or {}))

    def spaces(self, agent):
        return self.SPACES[agent]

    def state_space(self):
        return spaces.Box(0, 9, (1,), np.float64)

    def global_state(self):
        return [self.env.time]

    def reset(self, seed, options):
        self.env.time = 0
        return {"first": self.look("first")}, {"first": 0, "second": 0}, {}, {}, None

    def step(self, action):
        time = self.env.time = self.env.time + 1
        rewards = {"first": [time, 0.5], "second": [-time, 0.25]}
        if time < 5:
            mover = ("first", "second")[time % 2]
            return {mover: self.look(mover)}, rewards, {}, {}, {mover: {"time": time}}
        observations = {agent: self.look(agent) for agent in rewards}
        infos = {"first": self.env.last_info}
        return observations, rewards, {"first": True}, {"second": True}, infos

    def look(self, agent):
        moves = (self.env.time + (agent == "first")) // 2
        if agent == "second":
            return "é" * (moves + 1), np.int8([moves % 2, 1])
        frames = np.arange(3 * moves, 3 * moves + 6, dtype=np.uint8).reshape(2, 3)
        return {"frames": frames, "seen": np.full((moves, 2), moves, np.float32)}


def side(env_id, agent):
    return agent
