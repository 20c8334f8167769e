"""The envs that are timed. Workers import this, so each factory imports its own simulator."""

import random
import time
from typing import Any

import gymnasium as gym
import numpy as np

EPISODE_STEPS = 200
SQUAD_OBS_SIZE = 132
SQUAD_ACTIONS = 90
SPREAD_AGENTS = 16


class Null(gym.Env):
    """Does nothing, so that only the collector's own cost is left."""

    def __init__(self, shape: tuple[int, ...] = (64,), dtype: type = np.float32) -> None:
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.action_space = gym.spaces.Discrete(2)
        self.obs: np.ndarray = np.ones(shape, dtype)
        self.steps = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.steps = 0
        return self.obs, {}

    def step(self, action: int) -> tuple:
        self.steps += 1
        return self.obs, 1.0, self.steps == EPISODE_STEPS, False, {}


class Drawing(Null):
    """Fills its frame on each step: the least that an env with large observations must do."""

    def step(self, action: int) -> tuple:
        self.obs.fill(self.steps % 256)
        return super().step(action)


class Cameras(Drawing):
    """Two views and a few numbers, as a robot has."""

    def __init__(self) -> None:
        super().__init__((2, 128, 128, 3), np.uint8)
        view = gym.spaces.Box(0, 255, (128, 128, 3), np.uint8)
        joints = gym.spaces.Box(-1, 1, (9,))
        self.observation_space = gym.spaces.Dict(head=view, joints=joints, wrist=view)

    def observe(self) -> dict:
        return {"head": self.obs[0], "joints": np.zeros(9, np.float32), "wrist": self.obs[1]}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.observe(), super().reset()[1]

    def step(self, action: int) -> tuple:
        _, *rest = super().step(action)
        return self.observe(), *rest


class Waiting(Null):
    """Sleeps, as an env does that waits on a game or a server: unevenly, and long on a reset."""

    def __init__(self) -> None:
        super().__init__()
        self.random = random.Random()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        time.sleep(0.020)
        return super().reset()

    def step(self, action: int) -> tuple:
        time.sleep(self.random.expovariate(1 / 0.001))
        return super().step(action)


class Squad:
    """Speaks RLGym 2 with the shapes of a 2v2 match, and does no work."""

    def __init__(self) -> None:
        self.agents = ["blue-0", "blue-1", "orange-0", "orange-1"]
        self.observation_spaces = dict.fromkeys(self.agents, ("real", SQUAD_OBS_SIZE))
        self.action_spaces = dict.fromkeys(self.agents, ("discrete", SQUAD_ACTIONS))
        self.shared_info: dict = {}
        self.state = None
        self.obs = {agent: np.ones(SQUAD_OBS_SIZE, np.float32) for agent in self.agents}
        self.rewards = dict.fromkeys(self.agents, 1.0)
        self.nobody = dict.fromkeys(self.agents, False)
        self.everybody = dict.fromkeys(self.agents, True)
        self.steps = 0

    def observation_space(self, agent: str) -> tuple:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> tuple:
        return self.action_spaces[agent]

    def reset(self) -> dict:
        self.steps = 0
        return self.obs.copy()

    def set_state(self, state: None) -> dict:
        return self.reset()

    def step(self, actions: dict) -> tuple:
        self.steps += 1
        terminated = self.everybody if self.steps == EPISODE_STEPS else self.nobody
        return self.obs.copy(), self.rewards.copy(), terminated.copy(), self.nobody.copy()

    def close(self) -> None:
        pass


def image() -> gym.Env:
    return Null((4, 84, 84), np.uint8)


def cartpole() -> gym.Env:
    return gym.make("CartPole-v1")


def batched_cartpole(num_envs: int) -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")


def cheetah() -> gym.Env:
    return gym.make("HalfCheetah-v5")


def pong_frames() -> gym.Env:
    return gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))


def pong() -> gym.Env:
    return gym.wrappers.FrameStackObservation(pong_frames(), 4)


def connect_four() -> Any:
    import pettingzoo

    return pettingzoo.make("aec", "classic/connect_four_v3")


def rocket() -> Any:
    """A 2v2 match on RocketSim, from RLGym's stock parts."""
    from rlgym.api import RLGym
    from rlgym.rocket_league import action_parsers, done_conditions, state_mutators
    from rlgym.rocket_league.obs_builders import DefaultObs
    from rlgym.rocket_league.reward_functions import CombinedReward, GoalReward, TouchReward
    from rlgym.rocket_league.sim import RocketSimEngine

    return RLGym(
        state_mutator=state_mutators.MutatorSequence(
            state_mutators.FixedTeamSizeMutator(blue_size=2, orange_size=2),
            state_mutators.KickoffMutator(),
        ),
        obs_builder=DefaultObs(zero_padding=2),
        action_parser=action_parsers.RepeatAction(action_parsers.LookupTableAction(), repeats=8),
        reward_fn=CombinedReward((GoalReward(), 10.0), (TouchReward(), 0.1)),
        termination_cond=done_conditions.GoalCondition(),
        truncation_cond=done_conditions.NoTouchTimeoutCondition(timeout_seconds=30),
        transition_engine=RocketSimEngine(),
    )


def spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=SPREAD_AGENTS)


def allow_entity_gym() -> None:
    """Put back the one name that entity-gym needs and NumPy 2 dropped."""
    vars(np)["bool8"] = np.bool_


def multi_snake() -> Any:
    allow_entity_gym()
    from entity_gym.examples.multi_snake import MultiSnake

    return MultiSnake()
