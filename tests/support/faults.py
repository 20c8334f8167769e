"""Envs that go wrong on cue, and whose transitions can be checked from their content."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from rollout.drivers import AgentsDriver, HostDriver

LIFE, STEP, ACTION = range(3)  # an observation: a random name of the life, and its last step
OBSERVATIONS = gym.spaces.Box(0, 2**62, (3,), np.int64)
ACTIONS = gym.spaces.Discrete(7)


def boom():
    raise ZeroDivisionError("the simulator fell over")


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def quiet_exit():
    os._exit(0)


def hang_in_python():
    while True:
        time.sleep(0.01)


def hang_in_c():
    """Holds the GIL, and goes on through signals."""
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


class Awkward(Exception):
    def __init__(self, code, where, why):
        super().__init__(f"{code} at {where}: {why}")


def raise_awkward():
    raise Awkward(7, "the gate", "no key")


def raise_with_lock():
    raise RuntimeError("locked out", threading.Lock())


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Fault:
    """Does `what` at an env's `nth` time in `phase`. With a `once` path, only in one process."""

    def __init__(self, what, phase="step", nth=1, once=None):
        self.what, self.phase, self.left, self.once = what, phase, nth, once

    def __call__(self, phase):
        self.left -= phase == self.phase
        if phase == self.phase and self.left == 0 and not (self.once and self.once.exists()):
            if self.once:
                self.once.touch()
            self.what()


class Tracer(gym.Env):
    """Pays its action, and terminates after `length` steps. Logs each close to the `log` file."""

    observation_space, action_space = OBSERVATIONS, ACTIONS
    level = 0

    def __init__(self, fault=None, length=5, delay=0, log=None):
        self.fault, self.length, self.delay, self.log = fault or str, length, delay, log
        self.steps = 0
        self.fault("build")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fault("reset")
        self.life, self.age = self.np_random.integers(2**62), 0
        return np.int64([self.life, 0, 0]), {"level": self.level}

    def step(self, action):
        self.fault("step")
        if self.delay:
            time.sleep(self.delay)
        self.age += 1
        self.steps += 1
        obs = np.int64([self.life, self.age, action])
        return obs, action, self.age == self.length, False, {"level": self.level}

    def close(self):
        if self.log:
            with Path(self.log).open("a") as log:
                log.write(f"{id(self)} of {os.getpid()}\n")
        self.fault("close")


class Leaky(Tracer):
    """Takes a megabyte for good on every step."""

    def step(self, action):
        self.kept = (getattr(self, "kept", None), b"x" * 2**20)
        return super().step(action)


class Pair(AgentsDriver):
    """Two tracers as the agents of one env. Only the first has the fault."""

    def __init__(self, fault=None, length=5):
        self.tracers = {"left": Tracer(fault, length), "right": Tracer(None, length)}
        super().__init__(self.tracers["left"])

    def reset(self, seed, options):
        seeds = (None, None) if seed is None else (seed, seed + 1)
        pairs = zip(self.tracers.items(), seeds, strict=True)
        return {name: tracer.reset(seed=seed)[0] for (name, tracer), seed in pairs}, None

    def step(self, actions):
        results = {name: self.tracers[name].step(action) for name, action in actions.items()}
        return tuple({name: result[at] for name, result in results.items()} for at in range(5))


class Host(HostDriver):
    """Tracers as one batch that resets in the same step. Only the first has the fault."""

    def __init__(self, fault=None, size=2, kind=Tracer):
        self.size = size
        self.tracers = [kind(None if at else fault, 4 + at) for at in range(size)]
        super().__init__(self.tracers[0])

    def reset(self, seed, options):
        seeds = [seed and seed + at for at in range(self.size)]
        return [t.reset(seed=seed)[0] for t, seed in zip(self.tracers, seeds, strict=True)], None

    def step(self, actions):
        results = [t.step(action) for t, action in zip(self.tracers, actions, strict=True)]
        obs, rewards, ended, truncated, infos = map(list, zip(*results, strict=True))
        finals = {at: (obs[at], infos[at]) for at in np.flatnonzero(ended)}
        for at in finals:
            obs[at], infos[at] = self.tracers[at].reset()
        return obs, rewards, ended, truncated, infos, finals


class Course(Tracer):
    bonus = 0

    def advance(self, by=1):
        self.bonus = 3 * self.bonus + self.level + by  # so that the order shows


def other_space(**spaces):
    env = Tracer()
    vars(env).update(spaces)
    return env
