"""Envs, policies and hooks for configs to name."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

import rollout
from tests.support.envs import Counter


class Logged(Counter):
    """Appends a byte to `log` for each step that it completes. Step number `at` goes wrong."""

    def __init__(self, log, trouble=None, at=None, delay=0.0):
        super().__init__(delay=delay)
        self.log, self.trouble, self.at, self.steps = Path(log), trouble, at, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.at:
            self.log.with_suffix(".trouble").touch()
            if self.trouble == "raise":
                raise RuntimeError("the simulator broke")
            if self.trouble == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        result = super().step(action)
        with self.log.open("ab") as log:
            log.write(b".")
        return result


class Chatty(Counter):
    def reset(self, **keywords):
        print("chatter from Python")
        os.write(1, b"chatter from C\n")
        return super().reset(**keywords)


class Screen(Counter):
    observation_space = spaces.Box(0, 255, (512, 512), np.uint8)

    def reset(self, **_):
        return np.zeros((512, 512), np.uint8), {}

    def step(self, action):
        return np.zeros((512, 512), np.uint8), 0.0, False, False, {}


class Hunt:
    """A fox and three hares, which drop out one by one. An owl joins late in each episode."""

    possible_agents = ("fox", "hare_0", "hare_1", "hare_2", "owl")
    sight, moves, leaps = spaces.Discrete(99), spaces.Discrete(4), spaces.Box(-1, 1, (2,))

    def observation_space(self, agent):
        return self.sight

    def action_space(self, agent):
        return self.leaps if agent.startswith("hare") else self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.clock = list(self.possible_agents[:-1]), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        self.clock += 1
        present = self.agents + ["owl"] * (self.clock == 7)
        ended = {agent: self.clock == 9 or agent == f"hare_{self.clock // 2}" for agent in present}
        self.agents = [agent for agent in present if not ended[agent]]
        rewards = {agent: float(np.sum(actions.get(agent, 0))) for agent in present}
        return dict.fromkeys(present, self.clock), rewards, ended, dict.fromkeys(present, False), {}


def species(env_id, agent):
    return agent.partition("_")[0]


def count(env):
    return env.unwrapped.count


def constant(observation_space, action_space, action=0, delay=0.0):
    def policy(batch):
        if delay:
            time.sleep(delay)
        return np.full(len(batch), action)

    return policy


def global_draws(observation_space, action_space):
    def policy(batch):
        actions = np.random.randint(action_space.n, size=len(batch))
        return rollout.Act(actions, {"size": np.full(len(batch), len(batch))})

    return policy


def breaking(observation_space, action_space, after):
    calls = iter(range(after))

    def policy(batch):
        if next(calls, None) is None:
            raise ZeroDivisionError("the policy broke")
        return np.zeros(len(batch), int)

    return policy


def breaking_at(observation_space, action_space, step):
    """It breaks for env 1, by when an ordered pool has sent env 0 its action for that step."""

    def policy(batch):
        if batch.env_id[0] == 1 and batch.step[0] == step:
            raise ZeroDivisionError("the policy broke")
        return np.zeros(len(batch), int)

    return policy
