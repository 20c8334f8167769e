"""Small envs whose every transition is known in advance."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def zeros(batch):
    return np.zeros(len(batch), int)


class Counter(gym.Env):
    """Observes its step count, pays 1, and ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=5, terminated=True, truncated=False, delay=0.0):
        self.length, self.flags, self.delay = length, (terminated, truncated), delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = (options or {}).get("start", 0)
        return np.float32([self.count]), {}

    def set_state(self, count):
        return self.reset(options={"start": count})

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.count += 1
        self.action = action
        flags = self.flags if self.count >= self.length else (False, False)
        return np.float32([self.count]), 1.0, *flags, {"count": self.count}


class Scripted(gym.Env):
    """Resets to a sample. Each step returns the parts that the next entry of `script` gives."""

    def __init__(self, script, observation_space=Counter.observation_space, action_space=None):
        self.script = iter(script)
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.action = action
        usual = {"obs": self.observation_space.sample(), "reward": 0.0, "terminated": False}
        return tuple((usual | {"truncated": False, "info": {}} | next(self.script, {})).values())


class Echo(gym.Env):
    """Observes its last action."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


class Noisy(gym.Env):
    """Random observations, rewards, episode ends and delays, all from its own generator."""

    observation_space = spaces.Dict(
        {"x": spaces.Box(-9, 9, (3,), np.float32), "n": spaces.Tuple([spaces.Discrete(9)])}
    )
    action_space = spaces.Discrete(3)

    def observe(self):
        return {"x": self.np_random.random(3, np.float32), "n": (self.np_random.integers(9),)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        time.sleep(np.random.random() ** 8 / 500)
        terminated, truncated = self.np_random.random(2) < 0.08
        return self.observe(), self.np_random.random() + action, terminated, truncated, {}


def atari():
    frames = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Breakout-v5", frameskip=1))
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(frames, 4), 17)


class Mine(gym.Wrapper):
    """A wrapper of the user's own."""
